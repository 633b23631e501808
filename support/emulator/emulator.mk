# Compiles CUDA files for the emulator.
$(BUILD)/emulated/%.cu.o: %.cu $(BUILD)/cxx.settings
	@mkdir -p $(@D)
	$(call say,emulated,$<)
	$(CXX) $(flags) $(CXXFLAGS) -iquote $(BUILD) -x c++ -c $< -o $@

# simple_backend.cu includes simple.cu, whose launches must be rewritten for the emulator. Its
# shared tiles go on the heap, or every thread of every program would be given room for them.
$(BUILD)/emulated/support/gpu/simple_backend.cu.o: $(BUILD)/emulated/simple.inc
$(BUILD)/emulated/simple.inc: simple.cu support/emulator/launches.sed $(clean_first)
	@mkdir -p $(@D)
	{ echo '#line 1 "$<"' && sed -E -f support/emulator/launches.sed $<; } | sed -E \
	  's/__shared__ ([[:alnum:]_]+) (([[:alnum:]_]+)[[:alnum:]_, ]*);/struct \3_ { \1 \2; }; auto\& [\2] = on_heap<\3_>();/' > $@
