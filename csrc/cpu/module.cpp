// The CPU module. setup.py builds it once per instruction set, under the name PGMWN_MODULE.
#include <pybind11/stl.h>

#include "bind_ldam.h"
#include "encoder.h"
#include "int8.h"
#include "nearest.h"
#include "order.h"

PYBIND11_MODULE(PGMWN_MODULE, module) {
  using namespace pgmwn;
  bind_ldam(module);
  module.def("order_loss", &order_loss, WithoutGil());
  module.def("nearest_fold", &nearest_fold, WithoutGil());
  module.def("nearest_finish", &nearest_finish, WithoutGil());
  module.def("nearest_backward", &nearest_backward, WithoutGil());
  pybind11::class_<Dropout>(module, "Dropout", pybind11::module_local())
      .def(pybind11::init([](Address noise, int threshold) { return Dropout{noise, threshold}; }));
  module.def("attention", &attention, WithoutGil());
  module.def("gelu", &gelu, WithoutGil());
  module.def("add_norm", &add_norm, WithoutGil());
  module.def("add_norm_backward", &add_norm_backward, WithoutGil());
  module.def("sample_sums", &sample_sums, WithoutGil());
  module.def("panel_width", &panel_width);
  module.def("few_rows_product", &few_rows_product, WithoutGil());
  module.def("row_dots", &row_dots, WithoutGil());
#ifdef PGMWN_HAS_INT8
  pybind11::class_<Factor>(module, "Factor", pybind11::module_local())
      .def(pybind11::init<int, Address, int64_t, int64_t, bool>());
  module.def("int8_packed_size", &int8_packed_size);
  module.def("int8_pack", &int8_pack, WithoutGil());
  module.def("int8_product", &int8_product, WithoutGil());
#endif
}
