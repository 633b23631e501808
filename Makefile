# make        builds ./flash        make test   builds and runs the tests
NVCC ?= $(shell command -v nvcc)
BUILD ?= build
CXXFLAGS ?= -O2
flags := -std=c++20 -I. -MMD -MP -fPIC -fopenmp -Wall -Wextra -Wno-missing-field-initializers

kernels := $(wildcard *.cu common/*.cu)
library := $(patsubst %,$(BUILD)/%.o,$(wildcard cpu.cpp common/*.cpp emulator/*.cpp)) \
           $(patsubst %,$(BUILD)/emulated/%.o,$(kernels))
cli := $(patsubst %,$(BUILD)/%.o,$(wildcard reference.cpp cli/*.cpp))
tests := $(patsubst %,$(BUILD)/%.o,$(wildcard tests.cpp) $(filter-out tests/fuzz%,$(wildcard tests/*.cpp)))

ifneq ($(NVCC),)
cuda := $(dir $(realpath $(NVCC)))..
hopper := $(wildcard hopper/*.cu)
flags += -DFLASH_CUDA $(if $(hopper),-DFLASH_HOPPER) -isystem $(cuda)/include
library += $(patsubst %,$(BUILD)/%.o,$(kernels) $(hopper))
LDLIBS += -L$(cuda)/lib64 -lcudart_static -ldl -lrt
endif

flash: $(BUILD)/main.cpp.o $(cli) $(library)
	$(CXX) -fopenmp $(LDFLAGS) $^ $(LDLIBS) -o $@
$(BUILD)/flash-tests: $(tests) $(cli) $(library)
	$(CXX) -fopenmp $(LDFLAGS) $^ $(LDLIBS) -o $@
test: flash $(BUILD)/flash-tests
	$(BUILD)/flash-tests

$(BUILD)/%.cpp.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(flags) $(CXXFLAGS) -c $< -o $@
$(BUILD)/emulated/%.cu.o: %.cu
	@mkdir -p $(@D)
	$(CXX) $(flags) $(CXXFLAGS) -x c++ -c $< -o $@
$(BUILD)/%.cu.o: %.cu
	@mkdir -p $(@D)
	$(NVCC) -std=c++20 -O2 --expt-relaxed-constexpr -I. -MMD -MP -Xcompiler -fPIC -Xptxas -v \
	  -gencode=arch=compute_90a,code=sm_90a -c $< -o $@

-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
