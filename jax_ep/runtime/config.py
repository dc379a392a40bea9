"""Settings, from arguments and from the environment."""

import dataclasses
import difflib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jax_ep.network.advice import Finding
from jax_ep.runtime import environment, errors, quantities

_PREFIX = "JAX_EP_"
_BUILD_SETTING = "JAX_EP_CUDA"  # Often still set in the shell that installed us.
# Names that people use, though NVSHMEM reads neither.
_MISNOMERS = {"traffic_class": ("NVSHMEM_IB_TC", "HybridEP_IB_TC", "HYBRIDEP_IB_TC")}
# Other libraries' variables, which mean the same here.
_ALIASES = {"ranks_per_nvlink_domain": "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"}
# What people may write for a field, from other libraries' variables.
_SYNONYMS = {
    **dict.fromkeys(["tc", "ib_tc", "tos", "dscp"], "traffic_class"),
    **dict.fromkeys(["sl", "ib_sl"], "service_level"),
    **dict.fromkeys(["hca", "hca_list", "ib_hca"], "nic"),
    "num_rc_per_pe": "qps_per_peer",
}


def _setting(
    read: Callable[[object], object],
    default: object = None,
    *,
    word: str = "auto",
    nvshmem: str = "",
    is_rdma: bool = False,
    is_shared: bool = True,
) -> Any:
    """`word` is a further name for the default, and `nvshmem` is NVSHMEM's variable for it."""
    metadata = {"read": read, "default": default, "word": word, "nvshmem": nvshmem}
    metadata |= {"is_rdma": is_rdma, "is_shared": is_shared}
    return dataclasses.field(default=None, metadata=metadata)


def _rdma_setting(read: Callable[[object], object], is_shared: bool = False, **options: Any) -> Any:
    return _setting(read, is_rdma=True, is_shared=is_shared, **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """Settings for `initialize`, as a frozen dataclass. docs/settings.md has their table.

    A field that is not given is read from `JAX_EP_<FIELD>` when the Config is made. Failing that,
    or for `"auto"` or an empty value, it is read from NVSHMEM's variable for it, or else takes its
    default. Fields accept the same text as the variables.

    The fields up to `ibgda` must be the same on all processes. Those from `qps_per_peer` on apply
    between hosts, where `nic`, `traffic_class`, `service_level` and `gid_index` follow NCCL's
    settings by default.

    Attributes:
        workspace_bytes: GPU memory that each process sets aside for its peers, outside XLA's pool.
            An operation that does not fit runs in several passes.
        timeout_s: How long to wait for another rank before giving up on it.
        on_failure: `"raise"`, or `"continue"` to go on without a rank that has been silent for so
            long. See `live_ranks`.
        num_sms: The most SMs that a kernel may use, or `"all"` of this process's share. That is the
            default, but across hosts only the low-latency calls take more than the NICs can feed,
            and with `overlap` the default is 14 to 26, by the operation.
        overlap: Whether the kernels run on XLA's communication stream, beside other work.
            `moe_mlp` then hides its exchanges behind its own products.
        chunk_tokens: Tokens per unit of work. By default, chosen from the shape.
        nvlink_domain: `"auto"`, or `"host"` to let no domain span hosts.
        ranks_per_nvlink_domain: Cuts the domains that are found into smaller ones.
        qps_per_peer: RDMA queue pairs to each other process. By default, chosen from the bandwidth.
        ibgda: Whether the GPU drives the NIC itself. By default, if every process's NIC allows it.
        nic: The NICs to choose from, such as `"mlx5_0,mlx5_1"`, or to avoid, as in `"^mlx5_2"`.
            With `"none"`, only groups within an NVLink domain use the kernels.
        qp_depth: Requests that a QP can hold.
        traffic_class: RoCE's type-of-service byte, which is 4 x DSCP plus two ECN bits.
        service_level: InfiniBand's service level, or RoCE's priority.
        gid_index: RoCE's source address. By default, the NIC's first RoCE v2 one.
        udp_source_ports: For the QPs to each peer on RoCE: `"auto"`, `"off"`, a list or a range.
        lag_affinity: Whether to pin QPs to the ports of a bond in turn.
    """

    workspace_bytes: int = _setting(quantities.read_bytes, default=480 << 20)
    timeout_s: float = _setting(quantities.read_seconds, default=600.0)
    on_failure: str = _setting(quantities.one_of("raise", "continue"), default="raise")
    num_sms: int | str | None = _setting(quantities.read_count_or_all)
    overlap: bool = _setting(quantities.read_switch, default=False)
    chunk_tokens: int | None = _setting(quantities.read_count)
    nvlink_domain: str = _setting(quantities.one_of("auto", "host"), default="auto")
    ranks_per_nvlink_domain: int | None = _setting(quantities.read_count)
    qps_per_peer: int | None = _rdma_setting(
        quantities.whole_number(1, 256), is_shared=True, nvshmem="NVSHMEM_IBGDA_NUM_RC_PER_PE"
    )
    ibgda: bool | None = _rdma_setting(
        quantities.read_switch, is_shared=True, nvshmem="NVSHMEM_IB_ENABLE_IBGDA"
    )
    nic: str | None = _rdma_setting(quantities.read_nic_names_or_none)
    qp_depth: int = _rdma_setting(
        quantities.read_qp_depth, default=1024, nvshmem="NVSHMEM_QP_DEPTH"
    )
    traffic_class: int | None = _rdma_setting(
        quantities.whole_number(0, 255), nvshmem="NVSHMEM_IB_TRAFFIC_CLASS"
    )
    service_level: int | None = _rdma_setting(
        quantities.whole_number(0, 15), nvshmem="NVSHMEM_IB_SL"
    )
    gid_index: int | None = _rdma_setting(
        quantities.whole_number(0, 255), word="-1", nvshmem="NVSHMEM_IB_GID_INDEX"
    )
    udp_source_ports: str | tuple[int, ...] = _rdma_setting(
        quantities.read_udp_ports, default="auto"
    )
    lag_affinity: bool = _rdma_setting(quantities.read_switch, default=False)

    def __post_init__(self) -> None:
        for name, field in _FIELDS.items():
            object.__setattr__(self, name, _resolve(field, getattr(self, name)))
        errors.warn_of(findings_in_environment(self))


_FIELDS = {field.name: field for field in dataclasses.fields(Config)}


def settings_that(config: Config, quality: str) -> dict[str, Any]:
    """The fields for which `is_shared` or `is_rdma` holds."""
    return {name: getattr(config, name) for name in _FIELDS if _FIELDS[name].metadata[quality]}


def as_nvshmem_variables(settings: Mapping[str, Any]) -> dict[str, str]:
    return {
        field.metadata["nvshmem"]: str(int(value))
        for name, field in _FIELDS.items()
        if field.metadata["nvshmem"] and (value := settings[name]) is not None
    }


def read_setting(field_name: str, text: str) -> Any:
    """Raises ValueError saying what the field expects."""
    return _FIELDS[field_name].metadata["read"](text)


def all_names(field_name: str) -> str:
    """For an error that is found only later, when it is no longer known which of them was used."""
    others = _FIELDS[field_name].metadata["nvshmem"], _ALIASES.get(field_name)
    variables = filter(None, (_variable(field_name), *others))
    return f"{field_name} ({', '.join(variables)})"


def _variable(field_name: str) -> str:
    return _PREFIX + field_name.upper()


def _resolve(field: dataclasses.Field[Any], argument: object) -> object:
    sources = {field.name: argument} if argument is not None else {}
    variables = [] if sources else [_variable(field.name)]
    variables += [
        field.metadata["nvshmem"],
        _ALIASES.get(field.name, ""),
        *_MISNOMERS.get(field.name, ()),
    ]
    sources |= {name: environment.users(name) for name in variables if name}
    for name, value in sources.items():
        word = str(value).strip().lower() if isinstance(value, str | int) else None
        if word not in ("", "auto", field.metadata["word"]):
            return quantities.named(name, field.metadata["read"], value)
    return field.metadata["default"]


def findings_in_environment(config: Config) -> Iterator[Finding]:
    for name, misnomers in _MISNOMERS.items():
        for misnomer in filter(environment.users, misnomers):
            yield Finding(
                f"{misnomer} is not a variable that NVSHMEM reads. jax_ep takes it as {name} if "
                f"nothing else sets that, which is now {getattr(config, name)}.",
                f"Its proper name is {_variable(name)}, or {_FIELDS[name].metadata['nvshmem']}.",
            )
    for variable in sorted(os.environ.keys() - {_BUILD_SETTING}):
        if variable.upper().startswith(_PREFIX) and variable not in map(_variable, _FIELDS):
            typed = variable[len(_PREFIX) :].lower()
            near = difflib.get_close_matches(typed, [*_FIELDS, *_SYNONYMS], 1, cutoff=0.65)
            near += [name for name in _FIELDS if typed in name.split("_")]
            yield Finding(
                f"{variable} is not a setting, and is ignored.",
                f"Did you mean {_variable(_SYNONYMS.get(near[0], near[0]))}?"
                if near
                else "The settings are the fields of jax_ep.Config.",
            )
