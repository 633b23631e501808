# make         builds ./flash, with the GPU back ends if there is an nvcc
# make test    builds and runs the tests
# docs/contributing.md describes the other targets, and these settings:
NVCC ?= $(shell command -v nvcc 2>/dev/null)
ARCH = $(or $(installed_targets),80-ptx hopper)
BUILD = build$(if $(SANITIZE),/sanitize)
CXXFLAGS ?= $(if $(SANITIZE),-Og -g1,-O2)
PREFIX ?= /usr/local
PYTHON ?= python3

.DELETE_ON_ERROR:
.PHONY: all flash test test-full fuzz format format-check lint check-headers install dist python \
        test-python compare publish clean cuda-objects always notices
flash: $(BUILD)/flash
	@cmp -s $< $@ || { rm -f $@ && cp $< $@; }
all: flash

# ---- How make runs

# One job for each core. A -j on the command line overrides this by itself, but one that comes
# through the environment, from the user or from a parent make, has to be looked for.
ifeq ($(shell echo "-$$MAKEFLAGS -$$GNUMAKEFLAGS" | grep -E '(^| )-+[a-z]*j'),)
MAKEFLAGS += -j$(shell env -u OMP_NUM_THREADS nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
endif

# `make clean all` builds in parallel once it has cleaned, and `make test clean` runs in order.
clean_first := $(filter clean,$(firstword $(MAKECMDGOALS)))
ifneq ($(filter clean compare publish,$(wordlist 2,$(words $(MAKECMDGOALS)),$(MAKECMDGOALS))),)
.NOTPARALLEL:
endif

# $(call say,TOOL,FILE) prints one short line. V=1 prints the commands instead, and -s nothing.
ifneq ($(V),1)
.SILENT:
silent := $(findstring s,$(firstword -$(MAKEFLAGS)))
say = $(if $(silent),,printf '%-8s %s\n' $(1) $(2))
endif

# ---- What is built. Each list starts with its slowest files, so that no core waits at the end.

objects = $(patsubst %,$(BUILD)/%.o,$(1))
kernels := $(sort $(wildcard support/gpu/*.cu)) softmax.cu
emulator := support/emulator/all.cpp
fuzzers := $(wildcard tests/fuzz*.cpp)
library := $(call objects,$(kernels:%=emulated/%) \
             cpu.cpp $(wildcard support/common/*.cpp support/cpu/*.cpp) $(emulator))
checker := $(call objects,$(wildcard support/check/*.cpp) reference.cpp)
ladder := $(wildcard support/cli/*.cu)
cli := $(call objects,support/cli/all.cpp $(ladder:%=watched/%) support/emulator/monitor.cpp) $(checker)
tests := $(call objects,$(filter-out $(fuzzers) $(if $(SANITIZE),%_hopper_test.cpp), \
           $(wildcard tests.cpp tests/*.cpp)))
version := $(shell sed -n 's/.* version = "\(.*\)";/\1/p' flash.h)

# ---- The C++ compiler

# $(call accepts,SOURCE,FLAGS) is not empty if that program compiles and links.
accepts = $(shell printf '$(1)\nint main() {}' | $(CXX) $(2) -x c++ - -o /dev/null 2>/dev/null \
            && echo yes)
OPENMP := $(if $(call accepts,,-fopenmp),-fopenmp)
sanitizers := $(if $(SANITIZE),-fsanitize=address -fsanitize=undefined -fno-sanitize-recover=all)
# With -I, a user's file at the root called `random` or `math.h` would replace the standard header.
language := -std=c++20 -iquote .
nvcc_language := -std=c++20 -Xcompiler -iquote. --expt-relaxed-constexpr
flags := $(language) -MMD -MP -fPIC -pthread -Wall -Wextra -Wno-missing-field-initializers \
         $(or $(OPENMP),-fopenmp-simd -Wno-unknown-pragmas) $(sanitizers) $(if $(WERROR),-Werror)
libraries := -pthread $(OPENMP) $(sanitizers)

# ---- CUDA. Whatever this nvcc cannot build is left out, and a line in `notices` says so.

nvcc_version := $(if $(NVCC),$(shell $(NVCC) --version | sed -n 's/.*release \([0-9.]*\).*/\1/p'))
ifneq ($(filter 9.% 10.% 11.%,$(nvcc_version)),)
notices += 'nvcc $(nvcc_version) has no C++20, so flash will run on the CPU: a GPU needs CUDA 12.'
override NVCC :=
endif

ifneq ($(NVCC),)
cuda := $(abspath $(shell $(NVCC) --dryrun -c simple.cu 2>&1 | sed -n 's/^.\$$ TOP=//p'))

# The kernels need sm_75. A card that nvcc does not know gets PTX for the newest one before it.
cards := $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
           | tr -d . | grep -x '[0-9]*'))
known := $(shell $(NVCC) --list-gpu-code | tr -cd '0-9\n' | awk '$$1 >= 75' | sort -n)
ptx_for = $(lastword $(shell printf '%s\n' $(known) | awk '$$1 < $(1) { print $$1 "-ptx" }'))
target_for = $(or $(patsubst 90,90a,$(filter $(1),$(known))),$(call ptx_for,$(1)))
installed_targets := $(sort $(foreach card,$(cards),$(call target_for,$(card))))
too_new = 'nvcc $(nvcc_version) does not know sm_$(1), so the driver will compile PTX for that card.'
too_old = 'sm_$(1) is older than sm_$(firstword $(known)), so flash will use the CPU in its place.'
ifeq ($(ARCH),$(or $(installed_targets),80-ptx hopper))
notices += $(foreach card,$(filter-out $(known),$(cards)), \
             $(call $(if $(call ptx_for,$(card)),too_new,too_old),$(card)))
endif

hopper := $(if $(filter 90a hopper,$(ARCH)),$(sort $(wildcard support/hopper/*.cu)))
ifneq ($(and $(hopper),$(filter 12.0 12.1 12.2 12.3,$(nvcc_version))),)
notices += 'hopper needs nvcc 12.4 and this is $(nvcc_version), so an H100 will use the cuda back end.'
hopper :=
endif

cuda_flags := -DFLASH_CUDA $(if $(hopper),-DFLASH_HOPPER) -isystem $(cuda)/include
flags += $(cuda_flags)
library := $(call objects,$(hopper) $(kernels)) $(library)
ladder := $(if $(hopper),$(ladder),$(filter-out %_hopper.cu,$(ladder)))
cli += $(call objects,$(ladder))
libraries += -L$(cuda)/lib64 -L$(cuda)/lib -lcudart_static -ldl -lrt

# "86" is machine code for sm_86. "80-ptx" is PTX, which the driver compiles for sm_80 or later.
# "hopper" builds that back end, as "90a" does, and leaves the other kernels to the rest.
# The -O is for the host code, which only launches kernels. Device code is always optimised.
gencode = -gencode=arch=compute_$(1:-ptx=),code=$(if $(filter %-ptx,$(1)),compute,sm)_$(1:-ptx=)
nvcc_flags := $(nvcc_language) -MMD -MP -O1 -Xcompiler -fPIC -Xptxas -v --threads 2 \
              $(if $(WERROR),-Werror all-warnings) $(NVCCFLAGS)
$(BUILD)/%.cu.o: targets = $(filter-out hopper,$(ARCH))
$(BUILD)/support/hopper/%.cu.o: targets = 90a
endif

notices:
	@for notice in $(notices); do echo "$$notice" >&2; done

# ---- Compiling and linking

# Each of these files is rewritten only when its settings change, which rebuilds what used them.
$(BUILD)/cxx.settings: settings = $(CXX) $(flags) $(CXXFLAGS) $(LDFLAGS) $(LDLIBS)
$(BUILD)/nvcc.settings: settings = $(NVCC) $(nvcc_flags) $(ARCH)
$(BUILD)/cxx.settings $(BUILD)/nvcc.settings: always $(clean_first) notices
	@mkdir -p $(@D)
	@echo '$(settings)' | cmp -s - $@ || echo '$(settings)' > $@

$(BUILD)/%.cpp.o: %.cpp $(BUILD)/cxx.settings
	@mkdir -p $(@D)
	$(call say,c++,$<)
	$(CXX) $(flags) $(CXXFLAGS) $(own_flags) -c $< -o $@

# The log beside the object keeps ptxas's report of registers and spills. When ptxas has to
# serialise wgmma, at a great cost in speed, it says so only there, so we make it a warning.
$(BUILD)/%.cu.o: %.cu $(BUILD)/nvcc.settings
	@mkdir -p $(@D)
	$(call say,nvcc,$<)
	$(NVCC) $(nvcc_flags) $(foreach target,$(targets),$(call gencode,$(target))) -c $< -o $@ \
	  2> $(@:.o=.log) || { cat $(@:.o=.log) >&2; false; }
	@grep -v -e '^ptxas info' -e 'bytes stack frame' $(@:.o=.log) >&2 || true
	@! grep -e 'Potential Performance Loss' -e 'is injected' $(@:.o=.log) >&2 || [ -z '$(WERROR)' ]

# Parsing, printing and the tests gain nothing from -O2. Much of the tests' compile time would go to
# the standard headers, so those are compiled once, ahead. The sanitizers watch only what is tested.
test_flags := -Og $(if $(SANITIZE),-fno-sanitize=all -DFLASH_SANITIZED)
$(call objects,main.cpp support/cli/all.cpp): own_flags = $(if $(SANITIZE),,-O1)
with_standard := $(test_flags) -include $(BUILD)/standard.h -isystem $(BUILD)/include
$(tests): own_flags = $(with_standard)
$(tests): $(BUILD)/standard.h.gch
$(BUILD)/standard.h.gch: $(BUILD)/cxx.settings
	printf '#include <%s>\n' algorithm chrono cmath filesystem functional future map memory \
	  optional set span sstream string vector > $(@:.gch=)
	$(CXX) $(flags) $(CXXFLAGS) $(test_flags) -x c++-header $(@:.gch=) -o $@

define link
$(call say,link,$@)
$(CXX) $(LDFLAGS) $^ $(libraries) $(LDLIBS) -o $@
endef
$(BUILD)/flash: $(library) $(call objects,main.cpp) $(cli)
	$(link)

# Whatever includes a header of the CUDA toolkit, which CI also compiles with an older one.
cuda-objects: $(call objects,$(hopper) $(kernels) $(ladder) support/common/dispatch.cpp support/cli/machine.cpp)

-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)

clean:
	rm -rf $(BUILD) flash python/flash_ref/*.so

# ---- Tests

test: $(BUILD)/flash $(BUILD)/flash-tests
	FLASH=$(BUILD)/flash $(BUILD)/flash-tests --test-suite-exclude=full $(ARGS)
test-full: $(BUILD)/flash $(BUILD)/flash-tests
	FLASH=$(BUILD)/flash $(BUILD)/flash-tests --test-suite=full --no-skip $(ARGS)

$(BUILD)/flash-tests: $(library) $(cli) $(tests)
	$(link)
$(tests): | $(BUILD)/include

$(BUILD)/include: $(clean_first)
	$(if $(call accepts,#include <doctest/doctest.h>,$(CXXFLAGS) -E),mkdir -p,tests/get-doctest.sh) $@

FUZZ_SECONDS ?= 600
fuzz:
	$(MAKE) $(fuzzers:tests/%.cpp=run-%) BUILD=$(BUILD)/fuzz CXX=clang++ NVCC= SANITIZE=1 \
	  CXXFLAGS='-O1 -g -fsanitize=fuzzer-no-link'
$(fuzzers:tests/%.cpp=$(BUILD)/%): $(BUILD)/%: $(BUILD)/tests/%.cpp.o $(cli) $(library)
	$(link) -fsanitize=fuzzer
run-fuzz%: $(BUILD)/fuzz%
	@mkdir -p $<.corpus
	$< -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=$<- $(ARGS) $<.corpus

-include $(sort $(wildcard support/*/*.mk)) exercises/exercises.mk python/python.mk

# ---- Installing

$(BUILD)/libflash.a: $(library)
	$(call say,archive,$@)
	rm -f $@ && $(AR) rcs $@ $^

installed = $(DESTDIR)$(abspath $(PREFIX))
install: $(BUILD)/flash $(BUILD)/libflash.a
	$(call say,install,$(installed))
	install -d $(installed)/bin $(installed)/include $(installed)/lib/pkgconfig
	install $(BUILD)/flash $(installed)/bin
	install -m 644 flash.h $(installed)/include
	install -m 644 $(BUILD)/libflash.a $(installed)/lib
	printf '%s\n' 'prefix=$(abspath $(PREFIX))' 'Name: flash' 'Version: $(version)' \
	  'Description: Attention and fused softmax' 'Cflags: -I$${prefix}/include' \
	  'Libs: -L$${prefix}/lib -lflash $(libraries)' > $(installed)/lib/pkgconfig/flash.pc

dist:
	$(call say,archive,flash-$(version).tar.gz)
	git archive --prefix=flash-$(version)/ -o flash-$(version).tar.gz HEAD

# ---- Formatting and lint

# Any other file at the root is the user's.
FILES = reference.cpp cpu.cpp simple.cu softmax.cu flash.cu backward.cu hopper.cu flash.h main.cpp \
  tests.cpp $(shell find support tests exercises examples python | grep -E '\.(cpp|h|cu|cuh)$$')
format:
	clang-format -i $(FILES)
format-check:
	clang-format --dry-run --Werror $(FILES)

# Headers are checked with the files that include them. Kernels are read as nvcc reads them.
unit_of = $(or $(shell grep -l 'include "$(1)"' support/*/all.cpp),$(1))
linted = $(foreach file,$(filter %.cpp $(if $(NVCC),%.cu),$(FILES)),$(call unit_of,$(file)))
lint: $(linted:%=lint/%)
lint/examples/%: language += -I.
tidy = clang-tidy --quiet $(checks) $< -- $(language) $(cuda_flags) -isystem $(BUILD)/include
as_cuda = -x cuda --cuda-path=$(cuda) --cuda-device-only --cuda-gpu-arch=sm_90a -nocudalib \
          -isystem $(cuda)/include/cccl -Wno-unknown-cuda-version -Xclang -target-sdk-version=12.0
lint/%.cpp: %.cpp | $(BUILD)/include
	$(call say,lint,$<)
	$(tidy) $(OPENMP) -idirafter $(shell $(CXX) -print-file-name=include)
lint/%.cu: %.cu | $(BUILD)/include
	$(call say,lint,$<)
	$(tidy) $(as_cuda)
# This one is for the emulator alone, so it is read as C++, with the PTX left out.
lint/tests/emulator_test.cu: as_cuda = -x c++ -D'asm(...)=asm("")' -D'volatile(...)=("")'
lint/tests/emulator_test.cu: checks = --checks=-misc-unused-parameters,-bugprone-branch-clone

# Every header compiles with no other of ours. Without nvcc, the .cuh headers are left out.
check-headers: $(addprefix alone/,$(filter %.h $(if $(NVCC),%.cuh),$(FILES)))
alone/%.h: %.h $(BUILD)/standard.h.gch | $(BUILD)/include
	$(call say,c++,$<)
	$(CXX) $(filter-out -MMD -MP,$(flags)) $(CXXFLAGS) $(with_standard) -w -fsyntax-only -include $< -x c++ /dev/null
alone/%.cuh: %.cuh
	$(call say,nvcc,$<)
	$(NVCC) $(nvcc_language) -arch=sm_90a -w -ptx -include $< -x cu /dev/null -o /dev/null
