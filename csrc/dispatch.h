#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace inlaid {

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
};

// The instruction sets that this CPU and its operating system can run, fastest first.
std::vector<InstructionSet> instruction_sets();

}  // namespace inlaid
