"""Every private torch API, patch and version difference. Start here when a new torch breaks curv."""

# ruff: noqa: F401
from curv._torch.backward_calls import (
    BackwardCall,
    BackwardListener,
    before_backward,
    has_node_hook,
    has_older_part,
    has_tensor_hook,
    hidden_function,
    saves_subclass,
    scaler_of,
)
from curv._torch.collectives import CollectiveRecorder
from curv._torch.compiler import (
    around_calls,
    compiler_is_loaded,
    eager,
    is_compiled,
    may_recompile,
    outermost_compiled,
    skipped_by_compiler,
    uncompiled,
    untraced,
)
from curv._torch.draws import redirect_draws, register_redirection
from curv._torch.modules import (
    MEMBER_TABLES,
    BatchNorm,
    after_accumulation_hooks,
    as_real,
    averages_over_all_ranks,
    compiled_inner,
    convolution_padding,
    decouples_weight_decay,
    float64_device,
    gradient_hooks,
    hooks_on,
    hooks_on_all_modules,
    hooks_on_all_optimizers,
    in_float64,
    is_initialised,
    is_sharded,
    modules_in,
    needs_every_rank,
    norms_of,
    own_buffers,
    own_parameters,
    running_ddp,
    storage_of,
    timeout_of,
    unbatched_axes,
    uncopied,
    unwrap,
    version_of,
    widest_float,
    with_parameters,
)
from curv._torch.nodes import (
    DDP_OUTPUT_NODE,
    awaits_static_graph,
    backward_of,
    dtype_of,
    dual,
    function_modes,
    function_of,
    in_backward,
    in_custom_function,
    in_transform,
    is_builtin,
    remove_mode,
    saved_axes,
    saved_by,
    saved_tensor_slots,
    sequence_number,
    shape_of,
    without_function_modes,
    without_tangents,
)
from curv._torch.patches import SharedPatch, plain_forms, plain_rnns, without_reentrant_checkpoints, without_tf32
from curv._torch.probing import (
    base_of,
    between_backward_calls,
    calling_module,
    keeping_graph,
    noting_batch_sizes,
    refusing_nested_backward,
    script_uncompiled,
)
from curv._torch.reading import (
    ENGINE,
    OPTIMIZER_SETUP,
    constant_factor,
    count_dispatch_modes,
    current_scale,
    differences,
    in_functorch,
    in_jit_trace,
    is_compilers_own,
    is_profiling,
    set_frame_compiler,
    shard,
    unobserved,
)
from curv._torch.sampling import real_values, sample
from curv._torch.saved_hooks import (
    has_saved_hooks,
    noting_saved_hooks,
    register_own_hooks,
    saved_without_hooks,
    under_saved_hooks,
)
from curv._torch.tracebacks import drop_own_frame
