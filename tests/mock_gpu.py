"""A second device where there is no GPU. It computes on the CPU, rejects mixed devices, and counts what a GPU pays for.

Its tensors report the device `meta`, the one other device that every build of torch has.
"""

import copy
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _push_mode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
CPU = torch.device("cpu")
SYNCHRONIZING_OPERATORS = ("_local_scalar_dense", "nonzero", "_unique2", "unique_dim", "masked_select", "equal")
INDEXING_OPERATORS = ("index", "index_put", "index_put_", "_index_put_impl_")
# A subset of the policies of CUDA's autocast, which `meta` does not have.
LOW_PRECISION_FUNCTIONS = ("linear", "matmul", "bmm", "einsum", "conv1d", "conv2d", "scaled_dot_product_attention")
FLOAT32_FUNCTIONS = ("layer_norm", "softmax", "log_softmax", "logsumexp", "exp", "log", "cross_entropy", "normalize")


class OnDevice(torch.Tensor):
    """A tensor on the mock device. `cpu_tensor` holds its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, cpu_tensor):
        tensor = cls._make_wrapper_subclass(
            cls,
            cpu_tensor.shape,
            strides=cpu_tensor.stride(),
            storage_offset=cpu_tensor.storage_offset(),
            dtype=cpu_tensor.dtype,
            device=DEVICE,
        )
        tensor.cpu_tensor = cpu_tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *args):
        raise RuntimeError("This tensor is used outside its MockGpu.")

    def __deepcopy__(self, memo):
        tensor = OnDevice(copy.deepcopy(self.cpu_tensor, memo)).requires_grad_(self.requires_grad)
        tensor._is_param = getattr(self, "_is_param", False)
        return tensor

    def __reduce_ex__(self, protocol):
        return self.cpu_tensor.__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data):  # torch would drop the data on the way to `meta`
        return torch.tensor(data, dtype=self.dtype).to(DEVICE)


class MockAutocast(TorchFunctionMode):
    """Casts the arguments on the mock device as CUDA's autocast does. Like it, it casts a trained weight only once."""

    def __init__(self):
        super().__init__()
        self.dtype = None
        self.weight_cache = {}
        self.real_autocast = torch.autocast

    @contextmanager
    def create_context(self, device_type, dtype=None, enabled=True, cache_enabled=None):
        if device_type != DEVICE.type:
            with self.real_autocast(device_type, dtype, enabled, cache_enabled):
                yield
            return
        previous_dtype = self.dtype
        self.dtype = (dtype or torch.bfloat16) if enabled else None
        try:
            yield
        finally:
            self.dtype = previous_dtype
            if previous_dtype is None:
                self.weight_cache = {}

    def cast_tensor(self, tensor, dtype):
        if not tensor.is_floating_point():
            return tensor
        if not (tensor.is_leaf and tensor.requires_grad) or dtype == torch.float32:
            return tensor.to(dtype)
        key = (id(tensor), torch.is_grad_enabled())
        if key not in self.weight_cache:
            self.weight_cache[key] = (tensor, tensor.to(dtype))
        return self.weight_cache[key][1]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").strip("_")
        if name in ("tensor", "as_tensor") and torch.device(kwargs.get("device") or CPU) == DEVICE:
            return function(*args, **kwargs | {"device": CPU}).to(DEVICE)  # torch would drop the data
        if name == "getitem" and isinstance(args[0], OnDevice) and isinstance(args[1], list | tuple):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            args = (args[0], tuple(torch.tensor(x).to(DEVICE) if isinstance(x, list) else x for x in index))
        if self.dtype and name in (*LOW_PRECISION_FUNCTIONS, *FLOAT32_FUNCTIONS):
            dtype = self.dtype if name in LOW_PRECISION_FUNCTIONS else torch.float32
            args, kwargs = tree_map_only(OnDevice, lambda tensor: self.cast_tensor(tensor, dtype), (args, kwargs))
        return function(*args, **kwargs)


class MockGpu(TorchDispatchMode):
    """Runs the operators of `OnDevice` tensors.

    Attributes:
        operator_calls: The name of each operator that ran on the device, views included.
        waits: The name of each operator at which the host would wait for a real GPU.
    """

    def __init__(self):
        super().__init__()
        self.operator_calls = []
        self.waits = []
        self.autocast = MockAutocast()
        self.exit_stack = ExitStack()

    def __enter__(self):
        self.exit_stack.enter_context(mock.patch("torch.autocast", self.autocast.create_context))
        # A wrapper subclass cannot be viewed in inference mode.
        self.exit_stack.enter_context(mock.patch("torch.inference_mode", lambda mode=True: torch.no_grad()))
        self.exit_stack.enter_context(self.autocast)
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self.exit_stack.close()

    def reset_counts(self):
        self.operator_calls.clear()
        self.waits.clear()

    def move(self, model):
        """Move `model` to the mock device in place."""
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                if not isinstance(weight, OnDevice):
                    moved_weight = OnDevice(weight.detach().clone())
                    module._parameters[name] = torch.nn.Parameter(moved_weight, weight.requires_grad)
            for name, buffer in module.named_buffers(recurse=False):
                if not isinstance(buffer, OnDevice):
                    module._buffers[name] = OnDevice(buffer)
        return model

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = function.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        has_device_input = any(isinstance(tensor, OnDevice) for tensor in tensors)
        output_device = kwargs.get("device") or (DEVICE if has_device_input else CPU)
        if not has_device_input and output_device == CPU:
            return function(*args, **kwargs)
        if has_device_input and name != "copy_" and any(x.dim() and not isinstance(x, OnDevice) for x in tensors):
            raise RuntimeError(f"{function} mixes devices.")

        self.operator_calls.append(name)
        has_mask_index = name in INDEXING_OPERATORS and any(x is not None and x.dtype == torch.bool for x in args[1])
        has_dynamic_size = name == "repeat_interleave" and kwargs.get("output_size") is None
        is_download = output_device == CPU or (name == "copy_" and not isinstance(args[0], OnDevice))
        if has_device_input and (name in SYNCHRONIZING_OPERATORS or has_mask_index or has_dynamic_size or is_download):
            self.waits.append(name)

        cpu_args, cpu_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.cpu_tensor, (args, kwargs))
        if "device" in cpu_kwargs:
            cpu_kwargs["device"] = CPU
        result = function(*cpu_args, **cpu_kwargs)
        if output_device == CPU:
            return result
        if name.endswith("_") and result is not None:
            return args[0]
        return tree_map_only(torch.Tensor, OnDevice, result)


@contextmanager
def use_mock_accelerator(bfloat16=True):
    """Make the mock device the one that commands, Accelerate and `resolve_device` select. Yields its `MockGpu`."""
    from accelerate.state import AcceleratorState
    from transformers import PreTrainedModel

    from mmseq2set import MMS2SModel

    def run_on_host(function):
        """transformers builds models on the real `meta` device while it loads them."""

        def wrapper(*args, **kwargs):
            with _disable_current_modes(), torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)

        return wrapper

    def save_from_host(model, directory, **kwargs):
        """transformers takes `meta` weights for offloaded ones."""
        kwargs["state_dict"] = {key: weight.cpu() for key, weight in model.state_dict().items()}
        return save_pretrained(model, directory, **kwargs)

    def start_thread_in_mode(thread):
        """A dispatch mode applies to one thread, and the server predicts on others."""
        _push_mode(gpu)
        start_thread(thread)

    gpu = MockGpu()
    start_thread = threading.Thread._bootstrap_inner
    save_pretrained = MMS2SModel.save_pretrained
    patches = [
        mock.patch("torch.accelerator.is_available", lambda: True),
        mock.patch("torch.accelerator.current_accelerator", lambda *args, **kwargs: DEVICE),
        mock.patch.dict("os.environ", {"ACCELERATE_TORCH_DEVICE": DEVICE.type}),
        mock.patch("torch.accelerator.current_stream", lambda: mock.Mock(is_capturing=lambda: False)),
        mock.patch("torch.accelerator.synchronize"),
        mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
        mock.patch("torch.nn.utils.clip_grad._has_foreach_support", lambda *args: True),
        mock.patch("torch.nn.utils.clip_grad._device_has_foreach_support", lambda *args: True),
        mock.patch.object(
            PreTrainedModel, "from_pretrained", classmethod(run_on_host(PreTrainedModel.from_pretrained.__func__))
        ),
        mock.patch.object(threading.Thread, "_bootstrap_inner", start_thread_in_mode),
        mock.patch.object(MMS2SModel, "save_pretrained", save_from_host),
        mock.patch("mmseq2set.model.cpu_kernels.supports_bfloat16", lambda device_type: bfloat16),
    ]
    with ExitStack() as stack:
        AcceleratorState._reset_state(reset_partial_state=True)
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        for patch in patches:
            stack.enter_context(patch)
        yield stack.enter_context(gpu)
