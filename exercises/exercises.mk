# make exercise N=3               grades your answer to exercise 3
# make exercise N=3 SOLUTION=1    grades ours
# make exercise N=3 JSON=1        prints the result as JSON, for an autograder
# make check-exercises            proves that the graders tell right from wrong
.PHONY: exercise check-exercises

exercise_file := $(firstword $(if $(N),$(wildcard exercises/0$(N)_*.c* exercises/$(N)_*.c*)))
grader := $(call objects,$(wildcard exercises/grader/*.cpp) $(emulator))
prelude := $(BUILD)/exercises/prelude.h
grader_parts := $(grader) $(prelude).gch

# An empty blank leaves names unused, and that needs no warning.
exercise_flags := $(filter-out -MMD -MP,$(flags)) -Iexercises -g1 -Wno-unused -Wno-unused-parameter
$(prelude).gch: exercises/grader/prelude.h $(BUILD)/cxx.settings
	@mkdir -p $(@D)
	cp $< $(prelude)
	$(CXX) $(exercise_flags) -x c++-header $(prelude) -o $@

grade = COMPILE='$(CXX) $(exercise_flags) -include $(prelude)' LINKER='$(CXX)' \
        LINK='$(LDFLAGS) $(grader) -pthread $(OPENMP) $(sanitizers) $(LDLIBS)' \
        $(patsubst %/judge.sh,,$(judge))

# With JSON=1, nothing but the result may reach stdout.
ifneq ($(filter-out 0,$(JSON)),)
exercise: say =
endif

exercise: $(if $(filter 12 13 14,$(N)),$(judge_parts),$(if $(exercise_file),$(grader_parts)))
	@$(grade) exercises/grader/grade.sh '$(exercise_file)' $(if $(SOLUTION),solution)

check-exercises: $(grader_parts) $(judge_parts)
	@$(grade) exercises/grader/check.sh
