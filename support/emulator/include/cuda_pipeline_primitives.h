// The same names as cuda_pipeline.h, for the emulator.
#pragma once
#include "support/emulator/include/cuda_pipeline.h"
