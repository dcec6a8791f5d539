from native import Native, weights

from anyshape.loops import LoopKernel, MatmulKernel


def kernels_of(graph, kind):
    return [kernel for kernel, _ in graph.program.kernels if isinstance(kernel, kind)]


def test_layers_of_different_widths_share_their_code():
    def build(b, x):
        for width in (128, 192, 320, 250):
            x = b.apply("tanh", b.matmul(x, weights(b, x.shape[-1], width)))
        return x

    graph = Native(build, ("n", 40))
    assert len(kernels_of(graph, MatmulKernel)) == 1
    for count in (0, 1, 30):
        graph.check(n=count)


def test_shifted_rows_of_different_widths_share_their_code():
    def build(b, *images):
        return [b.sub(b.slice(b.pad(x, 0, 1, 0), 0, 0, x.shape[0]), x) for x in images]

    graph = Native(build, ("n", 32), ("m", 48), ("k", 160))
    assert len(kernels_of(graph, LoopKernel)) == 1
    graph.check(n=3, m=1, k=7)
