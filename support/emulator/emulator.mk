# Compiles CUDA files for the emulator, with $(emulate) SOURCE OBJECT FLAGS.
rewriter := $(BUILD)/rewrite
is_clang := $(findstring clang,$(shell $(CXX) --version))
emulate = sh support/emulator/compile.sh $(rewriter) '$(CXX)$(if $(is_clang), -Qunused-arguments)'
# The time goes to the emulator, so the kernels gain nothing from -O2. Under the sanitizers, any
# optimisation takes longer to compile than it saves.
emulated_flags = $(filter-out -MMD -MP,$(flags)) $(CXXFLAGS:-O2=-O1) $(if $(SANITIZE),-O0)

$(rewriter): support/emulator/rewrite.cpp $(clean_first)
	@mkdir -p $(@D)
	$(call say,c++,$<)
	$(CXX) $(language) -O1 $< -o $@

$(BUILD)/emulated/%.cu.o: %.cu $(BUILD)/cxx.settings $(rewriter)
	@mkdir -p $(@D)
	$(call say,emulated,$<)
	$(emulate) $< $@ $(emulated_flags) $(own_flags)

# For a file that is written against the CUDA Toolkit, textbook.h and include/ stand in for its
# headers. These are left empty: textbook.h has their names, or else kernels seldom use any.
stand_ins := $(patsubst %,$(BUILD)/cuda/%.h,cuda cudaTypedefs cuda_runtime cuda_runtime_api \
               cuda_fp16 cuda_bf16 cuda_fp8 device_launch_parameters device_functions builtin_types \
               math_constants vector_types vector_functions driver_types cuda_profiler_api cublas_v2 \
               cublasLt curand curand_kernel cooperative_groups/reduce cooperative_groups/memcpy_async)
textbook = -I$(BUILD)/cuda -Isupport/emulator/include -include support/emulator/textbook.h
$(stand_ins): $(clean_first)
	@mkdir -p $(@D)
	touch $@

# The monitor watches plain accesses through ThreadSanitizer's hooks. The compiler must leave each
# access as it is written, or a float4 would reach the hooks as four floats. A fiber has 64 KB.
monitor := $(call objects,support/emulator/monitor.cpp)
libraries += -ldl
watched_flags = $(language) $(textbook) -DFLASH_WATCHED -O1 -g1 -fPIE -fsanitize=thread \
  -fno-strict-aliasing -fno-threadsafe-statics -Wno-narrowing $($(if $(is_clang),clang,gcc)_watched_flags)
gcc_watched_flags := -fno-tree-sra -fno-tree-fre -fno-tree-dominator-opts -finline-functions \
  -Werror=frame-larger-than=49152 --param tsan-instrument-func-entry-exit=0 \
  --param tsan-distinguish-volatile=1
clang_watched_flags := -fno-sanitize-thread-func-entry-exit -fno-sanitize-thread-atomics \
  $(addprefix -mllvm -tsan-,instrument-memintrinsics=0 instrument-read-before-write distinguish-volatile)

$(BUILD)/watched/%.cu.o: %.cu $(BUILD)/cxx.settings $(rewriter) $(stand_ins)
	@mkdir -p $(@D)
	$(call say,emulated,$<)
	$(emulate) $< $@ $(watched_flags) $(own_flags)

# The tests have kernels of their own, and the hopper back end. The sanitizers cannot see into a
# watched file, so their build leaves those out.
$(BUILD)/flash-tests: $(monitor) $(call objects,emulated/tests/emulator_test.cu $(if $(SANITIZE),, \
  $(addprefix watched/,$(wildcard support/hopper/*.cu) tests/instructions.cu) \
  $(if $(hopper),tests/instructions.cu)))
$(BUILD)/tests/instructions.cu.o: targets = 90a
$(BUILD)/emulated/tests/%.cu.o: own_flags = -O1 -isystem $(BUILD)/include
$(BUILD)/emulated/tests/emulator_test.cu.o: | $(BUILD)/include
