# make judge KERNEL=my.cu [ARGS='--seq 8192 --causal']    builds, checks and times your kernel
# make check-judge                                        proves that it tells right from wrong
.PHONY: judge check-judge needs-gcc

judge_objects = $(call objects,$(1:%=support/judge/%.cpp))
harness := $(call judge_objects,harness judge) $(checker)
worker := $(call judge_objects,worker) $(monitor) $(call objects,$(emulator))
judge_emulator := $(call judge_objects,job emulated) $(checker)
judge_gpu := $(if $(installed_targets),$(call judge_objects,job gpu) $(checker) $(BUILD)/libflash.a)
entry := $(if $(is_clang),,$(BUILD)/support/judge/entry.h)
worker_parts := $(worker) $(rewriter) $(stand_ins) $(entry:=.gch)
judge_parts := $(if $(is_clang),needs-gcc,$(worker_parts) $(judge_emulator) $(judge_gpu))
needs-gcc:
	@echo 'The judge needs CXX=g++, since clang hides copies of vectors from its monitor.' >&2; false

$(call judge_objects,harness judge main): own_flags = -O0
$(BUILD)/judge: $(call judge_objects,main) $(harness)
	$(link)

# Headers would take most of the time of each build, so they are compiled once, ahead.
$(entry).gch: header_flags = $(watched_flags)
$(BUILD)/%.h.gch: %.h $(BUILD)/cxx.settings
	@mkdir -p $(@D)
	$(CXX) -include $< $(header_flags) -MMD -MP -x c++-header /dev/null -o $@

# The commands with which build.sh makes a worker.
export JUDGE_EMULATOR_COMPILE = $(emulate) "$$source" "$$object" \
  $(entry:%=-fpch-preprocess -include %) $(watched_flags)
export JUDGE_EMULATOR_LINK = $(call link_worker,$(judge_emulator))
export JUDGE_GPU_COMPILE = $(if $(judge_gpu),$(NVCC) $(nvcc_language) -O3 \
  $(foreach target,$(installed_targets),$(call gencode,$(target))) -c "$$source" -o "$$object")
export JUDGE_GPU_LINK = $(call link_worker,$(judge_gpu)) -L$(cuda)/lib64/stubs -L$(cuda)/lib/stubs \
  -Wl,--as-needed -lcuda
link_worker = $(CXX) $(LDFLAGS) "$$object" $(worker) $(1) $(libraries) $(LDLIBS)

judge: $(BUILD)/judge $(if $(KERNEL),$(judge_parts))
	@$< "$$KERNEL" $(ARGS)

check-judge: $(BUILD)/judge $(judge_parts)
	@support/judge/test.sh $<
