"""The statements that programs are made of.

In a template, X is a tensor, Y any other, and R is Y or, if that shares memory with X, its clone.
A and B are axes of X, N is an integer, K a small constant, and T a test of sizes. Every value stays
a whole number or a half, so results are exact.
"""

VIEWS = [
    "X.transpose(A, B)", "X.movedim(A, 0)", "X.unsqueeze(A)", "X.squeeze()", "X.squeeze(A)",
    "X[1:]", "X[:-1]", "X[::2]", "X[..., N:]", "X[..., :N]", "X[-N:]", "X[..., X.shape[-1] // 2 :]",
    "X[-1]", "X[..., 0]", "X.select(A, N)", "X.narrow(A, 1, X.shape[A] - 1)", "X[None, ..., -1:]",
    "X.expand(2, *X.shape)", "X[..., None].expand(*X.shape, N)", "X.diagonal(0, A, B)",
    "X.unfold(A, 2, 2)", "X.chunk(2, A)[-1]", "X.split([1, X.shape[A] - 1], A)[1]", "X.detach()",
    "X.view(-1)", "X.view(X.shape[0], -1)", "X.unflatten(A, (2, -1))",
]  # fmt: skip
VIEWS_OR_COPIES = [
    "X.reshape(-1)", "X.flatten(A)", "X.reshape(X.shape[::-1])", "X.contiguous()", "X.float()",
    "X.transpose(A, B).contiguous()", "X.transpose(A, B).reshape(-1)", "X.to(Y.dtype)",
]  # fmt: skip
COMPUTATIONS = [
    "X + Y", "X - Y * K", "X * N", "X + N", "torch.maximum(X, Y)", "torch.where(X > K, X, Y)",
    "X.clone()", "X.relu()", "-X", "X.long()", "X % 3", "X // 2", "X / 2", "X.flip(A)",
    "X.sum(A)", "X.sum(A, keepdim=True)", "X.amax(A)", "X.cumsum(A)",
    "X.sort(dim=A, stable=True).values",  # or which of equal elements gets a gradient is open
    "torch.cat([X, Y], A)", "torch.stack([X, X + 1], A)", "X.roll(N, A)",
    "X.repeat_interleave(2, A)", "X[torch.arange(N) % X.shape[0]]",
    "F.pad(X, (1, N))", "X.tril()", "(X % 4) @ (X % 3).mT", "X[X > K]",
    "torch.zeros_like(X)", "X.new_full((N, 2), K)", "torch.arange(N) + X.sum()",
    "X.sum(-1, keepdim=True) * self.weight", "F.linear((X % 4)[..., None], self.weight[:, None])",
    "X + self.state.sum()", "X + X.is_contiguous()", "X + X.dim()", "X * 2 if T else X - 1",
    "X[1:] if T else X",
]  # fmt: skip
WRITES = [
    "X.add_(K)", "X.neg_()", "X.mul_(2)", "X.add_(N)", "X.zero_()", "X.clamp_(min=K)", "X.add_(R)",
    "X.copy_(R)", "X[0] = K", "X[..., -1] += 1", "X[N:] = K", "X[::2] *= -1", "X[X > K] = 0",
    "X.masked_fill_(X < 0, K)", "X.transpose(A, B)[:1].sub_(3)", "self.state.add_(X.sum() % 5)",
    "self.state[1:] = X.sum() % 5",
]  # fmt: skip
BREAKS = ["torch._dynamo.graph_break()"]

INTEGERS = [
    "X.shape[A]", "X.shape[A] - 1", "X.shape[A] // 2", "(X.shape[A] + 1) // 2", "X.shape[A] % 3",
    "min(X.shape[A], 2)", "max(X.shape[A] - 2, 1)", "X.numel() % 4", "int(X.shape[A] * 0.7)",
    "len(X)", "count", "count", "1", "2",
]  # fmt: skip
TESTS = [
    "X.shape[A] == 1", "X.shape[A] > 1", "X.shape[A] == 0", "X.numel()", "X.shape[A] % 2",
    "X.shape[A] == X.shape[B]", "X.shape[A] > count", "X.shape[A] - 1", "X is Y",
]  # fmt: skip

KINDS = {
    "view": (VIEWS, 5),
    "view or copy": (VIEWS_OR_COPIES, 2),
    "computation": (COMPUTATIONS, 5),
    "write": (WRITES, 4),
    "break": (BREAKS, 0.6),
}
