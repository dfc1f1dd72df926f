"""How fast is tree attention? Time one layer on one step's tree, forward and backward, beside SDPA and flex_attention.

python -m benchmarks.attention
"""

from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.support import harness, models, workload
from cpl_kernels import tree_attention
from cpl_kernels.attention import Tree
from cplcore.runtime.devices import pick_dtype

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
OURS = "tree_attention"


def _heads_first(attend: Callable[..., Tensor], **options: Any) -> Attention:
    return lambda *qkv: attend(*(x.transpose(0, 1)[None] for x in qkv), **options)[0].transpose(0, 1)


def dense_sdpa(tree: Tree) -> Attention:
    """Attend with one N x N mask. CUDA's kernel for masks has no grouped heads, so keys and values are repeated."""
    rows = torch.arange(len(tree.tokens), device=tree.tokens.device)
    attend = _heads_first(
        F.scaled_dot_product_attention, attn_mask=(rows <= rows[:, None]) & (rows[:, None] < tree.ends)
    )
    return lambda q, *kv: attend(q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in kv))


def causal_sdpa(tree: Tree) -> Attention:
    """Attend to each sequence separately in a padded batch, which lets SDPA use FlashAttention."""
    paths = pad_sequence(tree.paths, batch_first=True)
    sequence = torch.searchsorted(paths.new_tensor(tree.lengths).cumsum(0), tree.path_starts, right=True)

    def attend(*qkv: Tensor) -> Tensor:
        q, k, v = (x[paths].transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[sequence, :, tree.positions]

    return attend


def flex(tree: Tree) -> Attention:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    size, ends = len(tree.tokens), F.pad(tree.ends, (0, 128))  # it asks about whole blocks
    mask = create_block_mask(lambda _, __, q, k: (k <= q) & (q < ends[k]), None, None, size, size, ends.device)
    return _heads_first(torch.compile(flex_attention, dynamic=False), block_mask=mask, enable_gqa=True)


CONTENDERS: dict[str, Callable[[Tree], Attention]] = {
    OURS: lambda tree: partial(tree_attention, tree=tree, backend="triton" if tree.tokens.is_cuda else "torch"),
    "its PyTorch twin": lambda tree: partial(tree_attention, tree=tree, backend="torch"),
    "SDPA, one mask": dense_sdpa,
    "SDPA, each sequence alone": causal_sdpa,
    "flex_attention": flex,
}


def _forward_backward(attend: Attention, inputs: list[Tensor]) -> list[Tensor]:
    *qkv, grad_output = inputs
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = attend(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, grad_output)]


def measure(tree: Tree, inputs: list[Tensor], repeats: int) -> dict[str, dict[str, Any]]:
    device, exact = inputs[0].device, _forward_backward(dense_sdpa(tree), [x.double() for x in inputs])
    runs, rows = {}, dict[str, dict[str, Any]]()
    for name, build in CONTENDERS.items():
        try:
            run = partial(_forward_backward, build(tree), inputs)
            errors = [float((a - b).norm() / b.norm()) for a, b in zip(run(), exact, strict=True)]
        except Exception as error:  # a peer may not support this device or dtype
            if name == OURS:
                raise
            rows[name] = {"skipped": f"{type(error).__name__}: {error}".splitlines()[0]}
        else:
            runs[name], rows[name] = run, {"largest_error": max(errors)}
    samples = harness.time_side_by_side(runs, device, repeats, calls=20 if device.type == "cuda" else 1)
    for name, seconds in samples.items():
        times_ours = harness.speedup(samples, OURS, over=name)
        rows[name] |= {"ms": 1e3 * median(seconds), "times_ours": times_ours, "samples": seconds}
    return rows


def main() -> None:
    device, parser = harness.default_device(), harness.make_parser(__doc__, "runs/benchmarks/attention.json")
    add = parser.add_argument
    add("--model", default="Qwen3-8B", choices=models.SHAPES, help="whose heads to take (%(default)s)")
    workload.add_arguments(parser)
    add("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    config, dtype = models.shape_config(models.SHAPES[arguments.model]), pick_dtype("auto", device)
    groups = workload.typical_slice(workload.from_arguments(arguments, config.vocab_size), arguments.batch_size)
    tree = workload.packed_tree(groups).to(device)
    torch.manual_seed(0)
    query_heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    heads = query_heads, kv_heads, kv_heads, query_heads  # of q, k, v and the output's gradient
    inputs = [torch.randn(len(tree.tokens), count, config.head_dim, device=device, dtype=dtype) for count in heads]
    rows = measure(tree, inputs, arguments.repeats)
    about = {"model": arguments.model, "dtype": str(dtype), "packed_tokens": len(tree.tokens)}
    harness.write_result(arguments.out, harness.describe_machine(device) | about | {"contenders": rows})
    columns = ["ms", "times_ours", "largest_error", "skipped"]
    print(tabulate([[name, *map(row.get, columns)] for name, row in rows.items()], ["", *columns], floatfmt=".3g"))


if __name__ == "__main__":
    main()
