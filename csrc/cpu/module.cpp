// The CPU module. setup.py builds it once per instruction set, under the name PGMWN_MODULE.
#include <pybind11/stl.h>

#include "bind_ldam.h"
#include "nearest.h"
#include "order.h"

PYBIND11_MODULE(PGMWN_MODULE, module) {
  using namespace pgmwn;
  bind_ldam(module);
  module.def("order_loss", &order_loss, WithoutGil());
  module.def("nearest_fold", &nearest_fold, WithoutGil());
  module.def("nearest_finish", &nearest_finish, WithoutGil());
  module.def("nearest_backward", &nearest_backward, WithoutGil());
}
