#include <numeric>
#include <thread>

#include "ops/invoke.h"
#include "tensors.h"

namespace rt::testing {
namespace {

Tensor counting(const Dims& shape) {
  const Tensor tensor = Tensor::empty(cpu::device(), shape, Float32);
  std::iota(tensor.data<float>(), tensor.data<float>() + tensor.numel(), 0);
  return tensor;
}

size_t allocated() { return cpu::device().allocator().stats().allocated; }

TEST(a_buffer_lives_until_any_thread_drops_its_last_view) {
  const size_t before = allocated();
  Tensor row = counting({4, 3}).select(0, 2);
  CHECK(allocated() == before + 48 && row.buffer()->bytes() == 48);
  CHECK(values_of(row) == Values{6, 7, 8});
  std::jthread([&] { row = Tensor(); }).join();
  CHECK(!row.defined() && allocated() == before);
}

TEST(bytes_make_the_round_trip_through_a_device) {
  const float sent[] = {1.5f, -2, 3};
  float received[3] = {};
  const Tensor tensor = Tensor::empty(cpu::device(), {3}, Float32);
  tensor.device().copy_from_host(tensor.bytes(), sent, sizeof(sent));
  tensor.device().copy_to_host(received, tensor.bytes(), sizeof(received));
  CHECK(std::ranges::equal(sent, received));
}

TEST(a_borrowed_tensor_owns_nothing) {
  int32_t numbers[] = {1, 2, 3, 4, 5};
  const Tensor odd = Tensor::borrow(cpu::device(), numbers, {3}, {2}, Int32);
  CHECK(!odd.buffer() && values_of(odd) == Values{1, 3, 5});
  CHECK_THROWS(InvalidArgument, "differ in length",
               Tensor::borrow(odd.device(), numbers, {3}, {}, Int32));
}

TEST(tensors_may_be_scalar_or_empty_but_not_impossible) {
  CHECK(counting({}).numel() == 1 && counting({}).buffer()->bytes() == 4);
  CHECK(counting({3, 0}).buffer()->bytes() == 0 && counting({3, 0}).view({0, 5}).is_contiguous());
  CHECK_THROWS(InvalidArgument, "no buffer can hold shape [2, -1]", counting({2, -1}));
  CHECK_THROWS(InvalidArgument, "no buffer can hold",
               counting({int64_t{1} << 32, int64_t{1} << 32}));
  CHECK_THROWS(Unsupported, "more than 8 dimensions", counting(Dims::filled(8, 1)).unsqueeze(0));
}

TEST(views_show_the_right_elements) {
  const Tensor x = counting({2, 3});
  CHECK(values_of(x.transpose(0, -1)) == Values{0, 3, 1, 4, 2, 5});
  CHECK(values_of(x.narrow(-1, 1, 2)) == Values{1, 2, 4, 5});
  CHECK(values_of(x.select(1, 2)) == Values{2, 5});
  CHECK(values_of(x.narrow(1, 1, 1).expand({2, 2, 2})) == Values{1, 1, 4, 4, 1, 1, 4, 4});
  CHECK(values_of(x.as_strided({2, 2}, {1, 4})) == Values{0, 4, 1, 5});
  CHECK(x.unsqueeze(-1).shape() == Dims{2, 3, 1} && x.narrow(0, 2, 0).numel() == 0);
  CHECK(counting({2, 3, 4}).permute({-1, 0, 1}).strides() == Dims{1, 12, 4});
  CHECK(x.is_contiguous() && !x.transpose(0, 1).is_contiguous());
  CHECK(x.transpose(0, 1).is_dense() && !x.narrow(1, 0, 2).is_dense());
}

TEST(views_reshape_only_where_the_strides_allow) {
  const Tensor part = counting({2, 3, 8}).narrow(2, 1, 4);
  for (const Dims& shape : {Dims{6, 4}, Dims{3, 2, 2, 2}, Dims{1, 6, 1, 4, 1}}) {
    CHECK(part.view(shape).shape() == shape && values_of(part.view(shape)) == values_of(part));
  }
  CHECK(!part.try_view({24}) && !part.try_view({2, 12}) && !part.try_view({4, 6}));
  CHECK_THROWS(InvalidArgument, "has no view as [24]", part.view({24}));
  CHECK_THROWS(InvalidArgument, "cannot view [2, 3, 4] as [5]", part.view({5}));
}

TEST(views_reject_invalid_arguments) {
  const Tensor x = counting({2, 3});
  CHECK_THROWS(InvalidArgument, "dimension 2 is out of range for rank 2", x.transpose(0, 2));
  CHECK_THROWS(InvalidArgument, "dimension -3", x.size(-3));
  CHECK_THROWS(InvalidArgument, "dimension 3", x.unsqueeze(3));
  CHECK_THROWS(InvalidArgument, "not a permutation", x.permute({0, 0}));
  CHECK_THROWS(InvalidArgument, "not a permutation", x.permute({0}));
  CHECK_THROWS(InvalidArgument, "not a permutation", x.permute({0, 1, 0}));
  CHECK_THROWS(InvalidArgument, "2 elements from 2 do not fit a dimension of size 3",
               x.narrow(1, 2, 2));
  CHECK_THROWS(InvalidArgument, "do not fit", x.narrow(1, -1, 1));
  CHECK_THROWS(InvalidArgument, "do not fit", x.narrow(1, 1, INT64_MAX));
  CHECK_THROWS(InvalidArgument, "do not fit", x.select(0, 2));
  CHECK_THROWS(InvalidArgument, "do not broadcast", x.expand({2, 4}));
  CHECK_THROWS(InvalidArgument, "cannot expand", x.expand({3}));
  CHECK_THROWS(InvalidArgument, "reaches outside", x.as_strided({2, 3}, {4, 1}));
  CHECK_THROWS(InvalidArgument, "no buffer can hold", x.as_strided({2}, {-1}));
  CHECK_THROWS(InvalidArgument, "no buffer can hold", x.view({-2, -3}));
}

TEST(accessors_follow_strides_and_check_type_and_rank) {
  const Tensor x = counting({2, 3});
  x.transpose(0, 1).accessor<float, 2>()(2, 0) = 9;
  CHECK(values_of(x) == Values{0, 1, 9, 3, 4, 5});
  CHECK(x.accessor<const float, 2>()(1, 1) == 4);
  CHECK_THROWS(InvalidArgument, "a float32 tensor read as int32", x.data<int32_t>());
  CHECK_THROWS(InvalidArgument, "a float32 tensor read as float64", x.accessor<double, 2>());
  CHECK_THROWS(InvalidArgument, "shape [2, 3] indexed with rank 3", x.accessor<float, 3>());
}

TEST(operations_run_by_name_with_defaults_keywords_and_overloads) {
  const Tensor x = counting({2, 2});
  CHECK(values_of(ops::compute("add", {x, 1})) == Values{1, 2, 3, 4});
  CHECK(values_of(ops::compute("add", {x, x}, {{"alpha", 0.5}})) == Values{0, 1.5, 3, 4.5});
  CHECK(values_of(ops::compute("sum", {x, 1})) == Values{1, 5});  // One int for `ints`.
  CHECK(values_of(ops::compute("max", {x})) == Values{3});
  CHECK(values_of(ops::invoke("max", {x, 0}).indices) == Values{1, 1});
  CHECK(ops::compute("contiguous", {x}).bytes() == x.bytes());
}

TEST(operations_by_name_reject_what_they_cannot_take) {
  const Tensor x = counting({2, 2});
  const Tensor integers = Tensor::empty(x.device(), {0}, Int32);
  CHECK_THROWS(InvalidArgument, "no operation named 'plus'", ops::invoke("plus", {x, x}));
  CHECK_THROWS(InvalidArgument, "no signature of add", ops::invoke("add", {x}));
  CHECK_THROWS(InvalidArgument, "no signature of add", ops::invoke("add", {x, x, 2}));
  CHECK_THROWS(InvalidArgument, "no signature of add", ops::invoke("add", {x, x}, {{"other", x}}));
  CHECK_THROWS(InvalidArgument, "no signature of mm", ops::invoke("mm", {x, 2.0}));
  CHECK_THROWS(Unsupported, "no kernel for int32", ops::invoke("layer_norm", {integers, Dims{0}}));
  CHECK_THROWS(InvalidArgument, "undefined tensor", ops::invoke("mm", {x, Tensor()}));
  CHECK_THROWS(InvalidArgument, "use invoke", ops::compute("max", {x, 0}));
}

TEST(an_unknown_instruction_set_is_refused_with_the_choices) {
  CHECK_THROWS(Unsupported, "no instruction set 'mmx': choose from ",
               cpu::select_instruction_set("mmx"));
}

}  // namespace
}  // namespace rt::testing
