"""Every private name of torch's that we use."""

import torch

from remotetensor._torch.compiler import admit_to_compiled_graphs as admit_to_compiled_graphs
from remotetensor._torch.compiler import autocast_calls as autocast_calls
from remotetensor._torch.compiler import compiling as compiling
from remotetensor._torch.compiler import drop_guards_on_parts as drop_guards_on_parts
from remotetensor._torch.compiler import errors_without_values as errors_without_values
from remotetensor._torch.compiler import grad_mode_calls as grad_mode_calls
from remotetensor._torch.compiler import hide_from_dynamo as hide_from_dynamo
from remotetensor._torch.compiler import is_being_compiled as is_being_compiled
from remotetensor._torch.compiler import is_being_exported as is_being_exported
from remotetensor._torch.compiler import is_buffer_input as is_buffer_input
from remotetensor._torch.compiler import log_api_usage as log_api_usage
from remotetensor._torch.compiler import new_fake_mode as new_fake_mode
from remotetensor._torch.compiler import size_and_example as size_and_example
from remotetensor._torch.compiler import untraced as untraced
from remotetensor._torch.modes import autocast_off as autocast_off
from remotetensor._torch.modes import disable_torch_function as disable_torch_function
from remotetensor._torch.modes import dispatch_mode_count as dispatch_mode_count
from remotetensor._torch.modes import enable_torch_function as enable_torch_function
from remotetensor._torch.modes import fake_mode_active as fake_mode_active
from remotetensor._torch.modes import forward_gradients_enabled as forward_gradients_enabled
from remotetensor._torch.modes import function_mode_enabled as function_mode_enabled
from remotetensor._torch.modes import functorch_active as functorch_active
from remotetensor._torch.modes import inference_mode as inference_mode
from remotetensor._torch.modes import is_watched as is_watched
from remotetensor._torch.modes import jit_tracing as jit_tracing
from remotetensor._torch.modes import jit_tracing_off as jit_tracing_off
from remotetensor._torch.modes import modes_off as modes_off
from remotetensor._torch.modes import operators_unhandled as operators_unhandled
from remotetensor._torch.modes import saved_tensors_are_hooked as saved_tensors_are_hooked
from remotetensor._torch.modes import torch_function_enabled as torch_function_enabled
from remotetensor._torch.modes import views_tracked as views_tracked
from remotetensor._torch.modules import MODULE_CALL as MODULE_CALL
from remotetensor._torch.modules import TRANSFORMERS_INITIALIZER as TRANSFORMERS_INITIALIZER
from remotetensor._torch.modules import _detect_is_causal_mask as _detect_is_causal_mask
from remotetensor._torch.modules import _get_seq_len as _get_seq_len
from remotetensor._torch.modules import has_forward_hooks as has_forward_hooks
from remotetensor._torch.modules import is_persistent as is_persistent
from remotetensor._torch.modules import load_state_dict_hooks as load_state_dict_hooks
from remotetensor._torch.modules import module_tables as module_tables
from remotetensor._torch.modules import own_tensors as own_tensors
from remotetensor._torch.modules import put_own_tensor as put_own_tensor
from remotetensor._torch.modules import state_dict_hooks as state_dict_hooks
from remotetensor._torch.tensors import PARAMETER_FLAG as PARAMETER_FLAG
from remotetensor._torch.tensors import has_accumulation_hook as has_accumulation_hook
from remotetensor._torch.tensors import increment_versions as increment_versions
from remotetensor._torch.tensors import is_held_natively as is_held_natively
from remotetensor._torch.tensors import is_legacy_batched as is_legacy_batched
from remotetensor._torch.tensors import is_shared_between_processes as is_shared_between_processes
from remotetensor._torch.tensors import is_wrapper as is_wrapper
from remotetensor._torch.tensors import make_subclass as make_subclass
from remotetensor._torch.tensors import make_wrapper as make_wrapper
from remotetensor._torch.tensors import negative_view as negative_view
from remotetensor._torch.tensors import nn_builtins as nn_builtins
from remotetensor._torch.tensors import refuse_as_data as refuse_as_data
from remotetensor._torch.tensors import schema_arguments as schema_arguments
from remotetensor._torch.tensors import set_requires_grad as set_requires_grad
from remotetensor._torch.tensors import storage_users as storage_users
from remotetensor._torch.tensors import swap_contents as swap_contents
from remotetensor._torch.tensors import to_copy as to_copy
from remotetensor._torch.tensors import tree_flatten as tree_flatten
from remotetensor._torch.tensors import tree_leaves as tree_leaves
from remotetensor._torch.tensors import tree_map_only as tree_map_only
from remotetensor._torch.tensors import tree_unflatten as tree_unflatten

AUTOCAST_CALLS, GRAD_MODE_CALLS = autocast_calls(), grad_mode_calls()
dispatch_enabled = torch_function_enabled
function_mode_count = torch._C._len_torch_function_stack
no_torch_function = torch.nn.Parameter.__torch_function__
