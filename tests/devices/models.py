"""Small whole models, in ONNX."""

from unittest import mock

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from anyshape.cli import transformer


def parsed(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20]>\n{text}')
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def _random(*shape, dtype=np.float32):
    return (np.random.default_rng(shape).standard_normal(shape) / 4).astype(dtype)


def encoder(dtype=np.float32):
    """One layer."""
    with mock.patch.object(transformer, "LAYERS", 1):
        model = transformer.build_transformer()
    for tensor in model.graph.initializer:
        if (array := numpy_helper.to_array(tensor)).dtype == np.float32:
            tensor.CopyFrom(numpy_helper.from_array(array.clip(-6e4).astype(dtype), tensor.name))
    element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model.graph.output[0].type.tensor_type.elem_type = element
    return model


def encoder_feed(batch, seq):
    rng = np.random.default_rng(seq)
    mask = np.arange(seq) < rng.integers(1, seq + 1, (batch, 1))
    return {"input_ids": rng.integers(0, 1000, mask.shape), "attention_mask": mask.astype(np.int64)}


def glue():
    """The zoo's model of that name: the memory-bound work between matrix products."""
    return parsed(
        """
        glue (float[batch, seq, 256] x, float[batch, kept, 256] memory, float[batch, 256] bias,
              float heat) => (float[rows, 256] y, float[batch, 256] pooled)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] end = {1000000000},
         int64[4] split = {0, 0, 4, 64}, int64[3] whole = {0, 0, 256}, int64[2] flat = {-1, 256}>
        {
            cold = Neg(heat)
            scale = Exp(cold)
            old = Mul(memory, scale)
            scaled = Mul(x, scale)
            biases = Unsqueeze(bias, one)
            new = Add(scaled, biases)
            joined = Concat<axis = 1>(old, new)
            normed = LayerNormalization(joined, gain, shift)
            cut = Reshape(normed, split)
            heads = Transpose<perm = [0, 2, 1, 3]>(cut)
            soft = Softmax(heads)
            back = Transpose<perm = [0, 2, 1, 3]>(soft)
            merged = Reshape(back, whole)
            skipped = Shape<start = 1, end = 2>(memory)
            tail = Slice(merged, skipped, end, one)
            gate = Sigmoid(x)
            gated = Mul(tail, gate)
            sum = Add(gated, x)
            y = Reshape(sum, flat)
            length = Shape<start = 1, end = 2>(joined)
            longer = Add(length, one)
            half = Div(longer, two)
            front = Slice(normed, zero, half, one)
            mean = ReduceMean<keepdims = 0>(front, one)
            warm = Mul(bias, scale)
            bent = Tanh(warm)
            pooled = Add(mean, bent)
        }
        """,
        gain=_random(256),
        shift=_random(256)[::-1],
    )


def glue_feed(batch, seq, kept):
    return {
        "x": _random(batch, seq, 256),
        "memory": _random(batch, kept, 256),
        "bias": _random(batch, 256),
        "heat": np.array(0.3, np.float32),
    }


def convolutions(dtype=np.float32):
    """A strided one on three channels, a padded 3x3, a depthwise one, and pooling."""
    type = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    return parsed(
        f"""
        convolutions ({type.lower()}[n, 3, h, w] x) => ({type.lower()}[n, 16, i, j] y)
        {{
            a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, first, bias)
            b = Relu(a)
            c = Conv<pads = [1, 1, 1, 1]>(b, second)
            d = Add(c, b)
            e = Conv<group = 16, pads = [1, 1, 1, 1]>(d, third)
            y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(e)
        }}
        """,
        first=_random(16, 3, 3, 3, dtype=dtype),
        bias=_random(16, dtype=dtype),
        second=_random(16, 16, 3, 3, dtype=dtype) / dtype(4),
        third=_random(16, 1, 3, 3, dtype=dtype),
    )


def image_feed(n, h, w, dtype=np.float32):
    return {"x": _random(n, 3, h, w, dtype=dtype)}


def _one_operator(signature, node):
    imports = '<ir_version: 9, opset_import: ["" : 20, "anyshape" : 1]>'
    return onnx.parser.parse_model(f"{imports}\ng {signature} {{ {node} }}")


def routing(quant_mode, drop_pad_mode=0):
    return _one_operator(
        "(float16[n, h] x, int32[n, k] ids, float[m, h] scale) => (a, b, c, d)",
        f"""a, b, c, d = anyshape.moe_init_routing<
            expert_num = 256, quant_mode = {quant_mode}, drop_pad_mode = {drop_pad_mode},
            expert_capacity = 2, expert_tokens_num_flag = 1,
            expert_tokens_num_type = {1 if drop_pad_mode else 2}
        >(x, ids{", scale" * (quant_mode == 1)})""",
    )


def routing_with(scale_rank, **attributes):
    scale = ("", ", float[n] scale", ", float[m, h] scale")[scale_rank]
    listed = ", ".join(f"{name} = {value}" for name, value in attributes.items())
    return _one_operator(
        f"(float16[n, h] x, int32[n, k] expert_idx{scale}) => (a, b, c, d)",
        f"a, b, c, d = anyshape.moe_init_routing<{listed}>(x, expert_idx{scale and ', scale'})",
    )


def scatter_mean_gradient(real="float", integer="int32"):
    """Its sizes lead to every mode."""
    return _one_operator(
        f"({real}[a, m, b, h] grad_out, {integer}[a, n, b] index, {real}[a, m, b] count) => (y)",
        "y = anyshape.scatter_mean_grad<dim = 1>(grad_out, index, count)",
    )


def gradient_feed(before, length, after, tail, targets, real=np.float32, integer=np.int32):
    rng = np.random.default_rng(length)
    return {
        "grad_out": rng.standard_normal((before, targets, after, tail)).astype(real),
        "index": rng.integers(0, max(targets, 1), (before, length, after), integer),
        "count": rng.integers(1, 4, (before, targets, after)).astype(real),
    }


def quotients():
    return parsed("""
        g (float[n] x) => (int64[m] quotient, int64[m] rest)
        <int64 first = {-64}, int64 one = {1}, int64 sixteen = {16}, int64 eight = {8},
         int64 period = {24}> {
            count = Size(x)
            end = Mul(count, sixteen)
            counted = Range(first, end, one)
            quotient = Div(counted, eight)
            rest = Mod(counted, period)
        }
    """)
