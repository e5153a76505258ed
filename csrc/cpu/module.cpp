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
  pybind11::class_<Int8Rows>(module, "Int8Rows", pybind11::module_local())
      .def(pybind11::init<Address, Address>());
  pybind11::class_<Int8Product>(module, "Int8Product", pybind11::module_local())
      .def(pybind11::init<Address, Address, Address, Address>());
  module.def("quantize", &quantize, WithoutGil());
  module.def("dequantize", &dequantize, WithoutGil());
  module.def("gelu_quantize", &gelu_quantize, WithoutGil());
  module.def("add_norm_quantize", &add_norm_quantize, WithoutGil());
}
