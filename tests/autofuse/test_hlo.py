from fusebench.autofuse.hlo import HloSummary, read_hlo

COMPUTATIONS = """HloModule m, entry_computation_layout={(f32[8]{0})->f32[8]{0}}

%lone (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  %one = f32[] constant(1)
  %ones = f32[8]{0} broadcast(%one), dimensions={}
  ROOT %sum = f32[8]{0} add(%p, %ones), metadata={op_name="a = f32[] exp(b)"}
}

%joined (p: f32[8]) -> (f32[8], f32[8]) {
  %p = f32[8]{0} parameter(0)
  %size = f32[8]{0} abs(%p)
  %root = f32[8]{0} sqrt(%size)
  ROOT %both = (f32[8]{0}, f32[8]{0}) tuple(%size, %root)
}

%small (p: f32[8]) -> (f32[8], f32[8]) {
  %p = f32[8]{0} parameter(0)
  ROOT %f = (f32[8]{0}, f32[8]{0}) fusion(%p), kind=kLoop, calls=%joined
}
"""


def program(*lines):
    body = "".join(f"  {line}\n" for line in ("%x = f32[8]{0} parameter(0)", *lines))
    return f"{COMPUTATIONS}\nENTRY %main.4 (x: f32[8]) -> f32[8] {{\n{body}}}\n"


def test_a_fusion_around_one_operation_is_a_kernel_but_no_fusion():
    text = program(
        "%w = f32[8]{0} fusion(%x), kind=kLoop, calls=%lone", "ROOT %e = f32[8]{0} exponential(%w)"
    )
    assert read_hlo(text) == HloSummary(kernels=2, fusions=0)


def test_a_fusion_is_found_inside_a_call_and_with_several_results():
    text = program(
        "%c = (f32[8]{0}, f32[8]{0}) call(%x), to_apply=%small",
        "ROOT %g = f32[8]{0} get-tuple-element(%c), index=0",
    )
    assert read_hlo(text) == HloSummary(kernels=1, fusions=1)


def test_text_that_is_not_hlo_proves_no_fusion():
    assert read_hlo("fusion(") == HloSummary(0, 0)
