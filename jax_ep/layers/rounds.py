"""A sum over a number of rounds that only the devices know, with derivatives of every order.

JAX cannot transpose a `while_loop`, and loops that start from zeros would cost a pass over every
result and gradient even when they never run. So the first round stays ordinary JAX, between two
primitives that look after the later rounds:

    operands, marks = fork(operands)      passes them on; the marks are zeros
    totals = the first round of operands
    totals = join(totals, marks)          adds the later rounds in a loop

The marks' tangents are those of the later rounds, and `join` adds them to the first round's. In the
backward pass `fork` comes last. It is handed the first round's gradients, and the result's
cotangent as that of the marks, and adds the later rounds' gradients in a loop of the same kind.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, partial_eval

from jax_ep import _compat
from jax_ep.layers.loop import Arrays, Loop
from jax_ep.ops import rules
from jax_ep.ops.axes import Axes

Dims = Sequence[int | None]
_INDEX = np.int32(0)


@dataclasses.dataclass(frozen=True, eq=False)
class _Term:
    """`evaluate(index, operands)` closes over no tracer, and returns arrays of `types`."""

    evaluate: Callable[[Any, Arrays], Arrays] = dataclasses.field(repr=False)
    types: Sequence[Any]
    effects: Any = dataclasses.field(repr=False)
    loop: Loop
    permutes: bool

    def zeros(self) -> list[Array]:
        return [ad.instantiate_zeros(ad.Zero(aval)) for aval in self.types]

    def restrict(self, index: Array, operands: Arrays, moving: Sequence[int]) -> tuple[Any, Arrays]:
        """One round as a function of the operands at the positions `moving`, and their values."""

        def evaluate(values: Arrays) -> Arrays:
            return list(self.evaluate(index, rules.replace(operands, moving, values)))

        return evaluate, [operands[i] for i in moving]


def add_rounds(
    serve: Callable[[Any], Arrays],
    first: Any,
    later: Callable[[Array], Any],
    count: Array,
    loop: Loop,
) -> Arrays:
    """`serve(first) + serve(later(1)) + ... + serve(later(count - 1))`.

    Terms from `count` on must be zero, since `vmap` or another group may need more rounds. The
    result is differentiable in whatever `serve` closes over.
    """
    body, inputs = _trace(serve, first, loop)
    choice, tables = _trace(later, _INDEX, loop)
    num_tables = len(tables)

    def evaluate(index: Any, operands: Arrays) -> Arrays:
        inputs, tables = _cut(operands, num_tables)
        return body.evaluate(choice.evaluate(index, tables), inputs)

    term = dataclasses.replace(body, evaluate=evaluate)
    return _add(term, [*inputs, *tables], count, lambda xs: body.evaluate(first, xs[: len(inputs)]))


def apply_if(
    is_needed: Array, function: Callable[[Arrays], Arrays], arrays: Arrays, agreed_axes: Axes
) -> tuple[Arrays, Arrays]:
    """`arrays` again, and `function(arrays)`, which must be zeros unless `is_needed`.

    It runs as a second round. So if the caller goes on with the returned `arrays`, their gradients
    get this call's in place, and only when needed. A `lax.cond` would always add a whole array.
    """
    loop = Loop(2, agreed_axes, is_precise=False, replaces=True)
    body, others = _trace(function, list(arrays), loop)
    term = dataclasses.replace(body, evaluate=lambda _, xs: body.evaluate(*_cut(xs, len(others))))
    count = 1 + is_needed.astype(np.int32)
    operands, marks = _cut(fork_p.bind(count, *arrays, *others, term=term), len(term.types))
    return operands[: len(arrays)], join_p.bind(count, *operands, *term.zeros(), *marks, term=term)


def update_if(
    is_needed: Array,
    function: Callable[[], Arrays],
    arrays: Arrays,
    agreed_axes: Axes,
    *,
    adds: bool,
) -> list[Array]:
    """`arrays`, or if needed `function()`, which it `adds` to them or puts in their place."""
    if not arrays:
        return []
    loop = Loop(2, agreed_axes, is_precise=False, is_disjoint=False, replaces=not adds)
    body, operands = _trace(lambda _: function(), (), loop)
    term = dataclasses.replace(body, evaluate=lambda _, xs: body.evaluate((), xs))
    return list(_add(term, operands, 1 + is_needed.astype(np.int32), lambda _: arrays))


def _add(term: _Term, operands: Arrays, count: Array, first: Callable[[Arrays], Arrays]) -> Arrays:
    operands, marks = _cut(fork_p.bind(count, *operands, term=term), len(term.types))
    return join_p.bind(count, *operands, *first(operands), *marks, term=term)


def _trace(function: Callable[[Any], Any], example: Any, loop: Loop) -> tuple[_Term, Arrays]:
    """The operands are what `function` closes over. The term's results are flat."""
    closed = jax.make_jaxpr(function)(example)
    whole = rules.with_constants_first(closed, *jax.tree.leaves(example))
    # An exchange that nothing needs would stay in a loop's body, since XLA sees its side effect.
    jaxpr, is_used = partial_eval.dce_jaxpr(whole, [True] * len(closed.out_avals))
    uses_argument = is_used[len(closed.consts) :]

    def evaluate(argument: Any, operands: Arrays) -> Arrays:
        arguments = itertools.compress(jax.tree.leaves(argument), uses_argument)
        return jax.core.eval_jaxpr(jaxpr, (), *operands, *arguments)

    operands = list(itertools.compress(closed.consts, is_used))
    # Unlike the other collectives, `ppermute` and its kin do not name their axes in an effect.
    permutes = any("perm" in equation.params for equation in rules.walk(jaxpr))
    return _Term(evaluate, closed.out_avals, jaxpr.effects, loop, permutes), operands


def _cut(values: Sequence[Any], num_last: int) -> tuple[list[Any], list[Any]]:
    return list(values[: len(values) - num_last]), list(values[len(values) - num_last :])


def _fork(count: Array, *operands: Array, term: _Term) -> Arrays:
    return [*operands, *term.zeros()]


def _fork_jvp(primals: Arrays, tangents: Sequence[Any], *, term: _Term) -> tuple[Any, Any]:
    moving = rules.find_moving(tangents[1:])
    results = tangents_p.bind(
        *primals, *(tangents[1 + i] for i in moving), term=term, moving=moving
    )
    passed, later = _cut(results, len(term.types))
    _, marks = _cut(fork_p.bind(*primals, term=term), len(term.types))
    # The very same operands, or `scan` would save a copy of each layer's parameters.
    return [*primals[1:], *marks], [*rules.replace(tangents[1:], moving, passed), *later]


def _join(count: Array, *arrays: Array, term: _Term, in_lockstep: bool = False) -> Arrays:
    operands, sums = _cut(arrays, 2 * len(term.types))
    named_axes = None if in_lockstep or term.permutes else _compat.named_axes(term.effects)
    count = term.loop.agree(count, named_axes)
    return term.loop.run(lambda i: term.evaluate(i, operands), count, sums[: len(term.types)])


def _join_jvp(primals: Arrays, tangents: Sequence[Any], *, term: _Term) -> tuple[Any, Any]:
    others, later = _cut(tangents, len(term.types))
    _, first = _cut(others, len(term.types))
    return join_p.bind(*primals, term=term), list(map(ad.add_tangents, first, later))


def _tangents(count: Array, *arrays: Array, term: _Term, moving: tuple[int, ...]) -> Arrays:
    """Passes on the tangents of the operands at `moving`, and appends the later rounds'."""
    operands, tangents = _cut(arrays, len(moving))

    def push(index: Array) -> Arrays:
        evaluate, values = term.restrict(index, operands, moving)
        return jax.jvp(evaluate, [values], [tangents])[1]

    return [*tangents, *_add(*_trace(push, _INDEX, term.loop), count, lambda _: term.zeros())]


def _tangents_transpose(
    cotangents: Sequence[Any], count: Array, *arrays: Any, term: _Term, moving: tuple[int, ...]
) -> list[Array | None]:
    operands, tangents = _cut(arrays, len(moving))
    first, of_result = _cut(list(map(ad.instantiate_zeros, cotangents)), len(term.types))

    def pull(index: Array) -> Arrays:
        return jax.vjp(*term.restrict(index, operands, moving))[1](of_result)[0]

    loop = dataclasses.replace(term.loop, is_disjoint=False, replaces=False)
    totals = zip(tangents, _add(*_trace(pull, _INDEX, loop), count, lambda _: first), strict=True)
    wanted = [total if ad.is_undefined_primal(x) else None for x, total in totals]
    return [None, *[None] * len(operands), *wanted]


def _vmap(batch: Any, function: Callable[..., Any], in_axes: Any) -> Callable[..., Any]:
    return jax.vmap(
        function,
        in_axes,
        axis_name=batch.name,
        axis_size=batch.size,
        spmd_axis_name=batch.spmd_name,
    )


def _to_front(batch: Any, arrays: Arrays, dims: Dims) -> list[Array]:
    return _vmap(batch, list, [list(dims)])(list(arrays))


def _batch_term(batch: Any, term: _Term, operands: Arrays, dims: Dims) -> _Term:
    """Its results lead with the batch."""
    mapped = _vmap(batch, term.evaluate, (None, list(dims)))
    traced = jax.make_jaxpr(mapped)(_INDEX, list(operands))
    return dataclasses.replace(
        term,
        evaluate=lambda i, xs: mapped(i, list(xs)),
        types=traced.out_avals,
        effects=traced.effects,
    )


def _batch_fork(batch: Any, count: Array, operands: Arrays, dims: Dims, *, term: _Term) -> Any:
    term = _batch_term(batch, term, operands, dims)
    return fork_p.bind(count, *operands, term=term), [*dims, *[0] * len(term.types)]


def _batch_join(batch: Any, count: Array, arrays: Arrays, dims: Dims, *, term: _Term) -> Any:
    (operands, sums), (dims, sum_dims) = (_cut(xs, 2 * len(term.types)) for xs in (arrays, dims))
    term = _batch_term(batch, term, operands, dims)
    results = join_p.bind(count, *operands, *_to_front(batch, sums, sum_dims), term=term)
    return results, [0] * len(results)


def _batch_tangents(
    batch: Any, count: Array, arrays: Arrays, dims: Dims, *, term: _Term, moving: tuple[int, ...]
) -> Any:
    (operands, tangents), (dims, tangent_dims) = (_cut(xs, len(moving)) for xs in (arrays, dims))
    for j, i in enumerate(moving):
        if dims[i] != tangent_dims[j]:  # An operand and its tangent need the same shape.
            pair, pair_dims = [operands[i], tangents[j]], [dims[i], tangent_dims[j]]
            operands[i], tangents[j] = _to_front(batch, pair, pair_dims)
            dims[i] = tangent_dims[j] = 0
    term = _batch_term(batch, term, operands, dims)
    results = tangents_p.bind(count, *operands, *tangents, term=term, moving=moving)
    return results, [*tangent_dims, *[0] * len(term.types)]


def _declare(name: str, meaning: Any, types: Any, jvp: Any, batch_rule: Any) -> Primitive:
    """Each primitive takes the count first, and then the operands."""

    def batch_all(batch: Any, arrays: Arrays, dims: Dims, **params: Any) -> Any:
        if all(dim is None for dim in dims):
            results = primitive.bind(*arrays, **params)
            return results, [None] * len(results)
        count = arrays[0]
        if dims[0] is not None:  # All members run as many rounds as the one that needs most.
            count = count.max(initial=0)
        return batch_rule(batch, count, arrays[1:], dims[1:], **params)

    primitive = Primitive(f"jax_ep_rounds_{name}")
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(types)
    ad.primitive_jvps[primitive] = jvp
    batching.fancy_primitive_batchers[primitive] = batch_all
    _compat.register_lowering(primitive, _compat.lower_fun(meaning), platform=None)
    return primitive


def _fork_types(count: Any, *operands: Any, term: _Term) -> Any:
    return [*operands, *term.types], set()


def _join_types(*arrays: Any, term: _Term) -> Any:
    return term.types, term.effects


def _tangents_types(*arrays: Any, term: _Term, moving: tuple[int, ...]) -> Any:
    return [*_cut(arrays, len(moving))[1], *term.types], set()


fork_p = _declare("fork", _fork, _fork_types, _fork_jvp, _batch_fork)
join_p = _declare("join", _join, _join_types, _join_jvp, _batch_join)
_tangents_jvp = functools.partial(rules.jvp_through, _tangents)
tangents_p = _declare("tangents", _tangents, _tangents_types, _tangents_jvp, _batch_tangents)
ad.primitive_transposes[tangents_p] = _tangents_transpose
# We do not know that a TPU's groups may run their collectives different numbers of times.
_join_on_tpu = _compat.lower_fun(functools.partial(_join, in_lockstep=True))
_compat.register_lowering(join_p, _join_on_tpu, platform="tpu")
