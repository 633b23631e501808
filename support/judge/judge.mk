# make judge KERNEL=my.cu [ARGS='--seq 8192 --causal']    builds, checks and times your kernel
# make check-judge                                        proves that it tells right from wrong
.PHONY: judge check-judge

judge_core := $(call objects,support/judge/judge.cpp) $(checker)
judge_emulator := $(call objects,support/emulator/monitor.cpp $(emulator))
judge_gpu := $(if $(installed_targets),$(call objects,support/judge/gpu.cpp) $(BUILD)/libflash.a)
judge_parts := $(judge_core) $(judge_emulator) $(judge_gpu)

judge = JUDGE_CXX='$(CXX)' JUDGE_NVCC='$(NVCC)' JUDGE_LIBRARIES='$(LDFLAGS) $(libraries) $(LDLIBS)' \
        JUDGE_TARGETS='$(foreach target,$(installed_targets),$(call gencode,$(target)))' \
        JUDGE_CORE='$(judge_core)' JUDGE_EMULATOR='$(judge_emulator)' JUDGE_GPU='$(judge_gpu)' \
        support/judge/judge.sh

judge: $(if $(KERNEL),$(judge_parts))
	@$(judge) "$$KERNEL" $(ARGS)

check-judge: $(judge_parts)
	@$(patsubst %/judge.sh,%/test.sh,$(judge)) $(ARGS)
