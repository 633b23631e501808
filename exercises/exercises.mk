# make exercise N=3               grades your answer to exercise 3
# make exercise N=3 SOLUTION=1    grades ours
# make exercise N=3 JSON=1        prints the result as JSON, for an autograder
# make check-exercises            proves that the graders tell right from wrong
.PHONY: exercise check-exercises

exercise_file := $(firstword $(if $(N),$(wildcard exercises/0$(N)_*.c* exercises/$(N)_*.c*)))
grader := $(call objects,$(filter-out %/main.cpp,$(wildcard exercises/grader/*.cpp)))
prelude := $(BUILD)/exercises/grader/prelude.h
has_grader := $(filter exercises/0% exercises/10% exercises/11%,$(exercise_file))
exercise_parts := $(if $(has_grader),$(grader) $(prelude).gch $(worker_parts),$(judge_parts))

$(call objects,exercises/grader/main.cpp): own_flags = -O0
$(BUILD)/exercise: $(call objects,exercises/grader/main.cpp) $(harness)
	$(link)

# An empty blank leaves names unused, and that needs no warning.
exercise_flags := $(filter-out -MMD -MP,$(flags)) -g1 -Wno-unused -Wno-unused-parameter
$(prelude).gch: header_flags = $(exercise_flags)
export JUDGE_ANSWER_COMPILE = $(CXX) $(exercise_flags) -include $(prelude) -c "$$source" -o "$$object"
export JUDGE_ANSWER_LINK = $(call link_worker,$(grader))

# With JSON=1, nothing but the result may reach stdout.
as_json := $(if $(filter-out 0,$(JSON)),--json)
ifneq ($(as_json),)
exercise: say =
endif

exercise: $(BUILD)/exercise $(if $(exercise_file),$(exercise_parts))
	@$< '$(exercise_file)' $(if $(SOLUTION),--solution) $(as_json) $(ARGS)

check-exercises: $(BUILD)/exercise $(grader) $(prelude).gch $(judge_parts)
	@exercises/grader/check.sh $<
