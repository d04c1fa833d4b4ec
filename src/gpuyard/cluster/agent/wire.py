"""The kubelet's gRPC messages, described here so that no generated code has to match protobuf."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any
_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {
    "string": _Field.TYPE_STRING,
    "bool": _Field.TYPE_BOOL,
    "int32": _Field.TYPE_INT32,
    "int64": _Field.TYPE_INT64,
}
# Each field's number, name and type. A star repeats it. Fields that we never use are left out.
_MESSAGES = {
    "Empty": "",
    "Options": "1 pre_start_required bool, 2 get_preferred_allocation_available bool",
    "Register": "1 version string, 2 endpoint string, 3 resource_name string, 4 options Options",
    "NumaNode": "1 id int64",
    "Topology": "1 nodes *NumaNode",
    "Device": "1 id string, 2 health string, 3 topology Topology",
    "Devices": "1 devices *Device",
    "Ids": "1 ids *string",
    "IdLists": "1 containers *Ids",
    "Choice": "1 available *string, 2 must_include *string, 3 size int32",
    "Choices": "1 containers *Choice",
    "CdiDevice": "1 name string",
    "DeviceNode": "2 host_path string",
    "Allocation": "3 nodes *DeviceNode, 5 cdi_devices *CdiDevice",
    "Allocations": "1 containers *Allocation",
    "ResourceIds": "1 resource_name string, 2 ids *string",
    "Allocatable": "1 devices *ResourceIds",
    "ContainerResources": "1 name string, 2 devices *ResourceIds",
    "PodResources": "1 name string, 2 namespace string, 3 containers *ContainerResources",
    "PodList": "1 pods *PodResources",
    "PluginInfo": "1 type string, 2 name string, 4 supported_versions *string",
    "RegistrationStatus": "1 plugin_registered bool, 2 error string",
    "Claim": "1 namespace string, 2 uid string, 3 name string",
    "Claims": "1 claims *Claim",
    "PreparedDevice": (
        "1 request_names *string, 2 pool_name string, 3 device_name string, "
        "4 cdi_device_ids *string"
    ),
    "Prepared": "1 devices *PreparedDevice, 2 error string",
    "Unprepared": "1 error string",
    # On the wire, a map is a list of its entries.
    "PreparedClaim": "1 uid string, 2 answer Prepared",
    "PreparedClaims": "1 claims *PreparedClaim",
    "UnpreparedClaim": "1 uid string, 2 answer Unprepared",
    "UnpreparedClaims": "1 claims *UnpreparedClaim",
    "PoolDevice": "1 pool_name string, 2 device_name string",
    "Health": "1 device PoolDevice, 2 health int32, 3 last_updated_time int64",
    "Healths": "1 devices *Health",
}
# Some kubelets and servers reject the socket's path as an authority.
_CHANNEL_OPTIONS = (("grpc.default_authority", "localhost"), ("grpc.use_local_subchannel_pool", 1))


@cache
def _pool() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="kubelet.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for number, field, kind in map(str.split, filter(None, fields.split(","))):
            label = _Field.LABEL_REPEATED if kind.startswith("*") else _Field.LABEL_OPTIONAL
            added = described.field.add(name=field, number=int(number), label=label)
            added.type = _SCALARS.get(kind := kind.lstrip("*"), _Field.TYPE_MESSAGE)
            if kind not in _SCALARS:
                added.type_name = f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


@cache
def kind_of(name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


def message(kind: str, /, **fields: object) -> Message:
    return kind_of(kind)(**fields)


def _encode(sent: Message) -> bytes:
    return bytes(sent.SerializeToString())


def channel_to(socket_path: str) -> grpc.Channel:
    return grpc.insecure_channel(f"unix:{socket_path}", _CHANNEL_OPTIONS)


def call(socket_path: str, method: str, request: Message, reply: str, seconds: float) -> Message:
    """Make one call on a connection of its own, since the kubelet may have been replaced."""
    with channel_to(socket_path) as channel:
        return channel.unary_unary(method, _encode, kind_of(reply).FromString)(request, seconds)


def service(
    name: str,
    methods: Mapping[str, tuple[str, Callable[..., Message]]],
    streams: Mapping[str, tuple[str, Callable[..., Message]]],
) -> grpc.GenericRpcHandler:
    """Build a gRPC service. Each method has its request's type and its function."""
    kinds = (
        (methods, grpc.unary_unary_rpc_method_handler),
        (streams, grpc.unary_stream_rpc_method_handler),
    )
    handlers: dict[str, Any] = {
        method: make(function, kind_of(request).FromString, _encode)
        for given, make in kinds
        for method, (request, function) in given.items()
    }
    return grpc.method_handlers_generic_handler(name, handlers)
