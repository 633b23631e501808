# The Python package, its tests and the benchmark.
$(BUILD)/libflash_ref.so: $(call objects,$(wildcard python/*.cpp)) $(checker) $(library)
	$(link) -shared
python: $(BUILD)/libflash_ref.so
	install $< python/flash_ref/
test-python: python $(BUILD)/flash
	cd python && FLASH=$(abspath $(BUILD)/flash) $(PYTHON) -m pytest $(ARGS)
compare: python
	PYTHONPATH=python $(PYTHON) -m bench --out $(BUILD)/compare.csv $(ARGS)
publish: python
	PYTHONPATH=python $(PYTHON) -m bench.publish $(ARGS)
