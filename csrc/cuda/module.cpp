// The CUDA module. The host compiler builds this file, so it includes no CUDA header.
#include "bind_ldam.h"

namespace pgmwn {
int cuda_major();
}

PYBIND11_MODULE(PGMWN_MODULE, module) {
  pgmwn::bind_ldam(module);
  module.attr("cuda_major") = pgmwn::cuda_major();
}
