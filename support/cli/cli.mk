# The ladder's steps. flash.cu needs sm_80, so a build for older cards alone holds its PTX.
$(BUILD)/support/cli/ladder_mma.cu.o: targets = $(or $(filter-out hopper 75 75-ptx,$(ARCH)),80-ptx)
$(BUILD)/support/cli/ladder_hopper.cu.o: targets = 90a
# The lessons are also C++17, whose standard headers take nvcc a second less for each file.
$(call objects,$(ladder)): private nvcc_flags := $(subst c++20,c++17,$(nvcc_flags))
