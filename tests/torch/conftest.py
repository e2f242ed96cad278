import pytest


@pytest.fixture(autouse=True)
def _seeded(torch):
    torch.manual_seed(0)


@pytest.fixture(params=["nf4", "nested-fp4", "bfloat16-storage", "int8"])
def kind(request):
    return request.param


@pytest.fixture
def build(kind, ft, torch):
    """Makes a frozen linear layer of each kind, not yet quantized."""

    def make(inputs=64, outputs=128, **options):
        if kind == "int8":
            return ft.Linear8bitLt(inputs, outputs, has_fp16_weights=False, **options)
        if kind == "nested-fp4":
            return ft.LinearFP4(inputs, outputs, **options)
        storage = torch.uint8 if kind == "nf4" else torch.bfloat16
        return ft.LinearNF4(
            inputs, outputs, compress_statistics=False, quant_storage=storage, **options
        )

    return make


@pytest.fixture(scope="session")
def decoded(ft, torch):
    """A layer's weight in float32, by way of its state_dict."""
    import fewbits as fb

    def decode(layer):
        q = fb.QuantizedTensor.from_dict(layer.state_dict(), "weight")
        return fb.dequantize(q, dtype="float32")

    return decode
