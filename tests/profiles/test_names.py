import pytest

from fusebench.profiles.names import shortened

FUNCTOR = "at::native::BinaryFunctor<float, float, float, at::native::binary_internal::MulFunctor<float> >"
LAMBDA = "at::native::rsqrt_kernel_cuda(at::TensorIteratorBase&)::{lambda()#2}::operator()() const"


@pytest.mark.parametrize(
    ("argument", "label"), [(FUNCTOR, "MulFunctor<float>"), (LAMBDA, "rsqrt_kernel_cuda")]
)
def test_a_gpu_kernels_label_starts_with_its_operation(argument, label):
    name = f"void at::native::vectorized_elementwise_kernel<4, {argument}, std::array<char*, 2ul> >(int)"
    assert shortened(name) == f"{label} in vectorized_elementwise_kernel"


def test_any_other_long_name_keeps_both_ends():
    assert shortened("start" + "x" * 80 + "end", 30) == "start" + "x" * 15 + "…" + "x" * 6 + "end"
