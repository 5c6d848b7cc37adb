"""Theano's modules, and where symgraph keeps what they held.

An entry is a module of ours. Alone, it stands for all of its public names. After a colon comes a choice of names,
each written `name` or `theirs=ours`. Later entries win.
"""

_GRAPH = "graph: Apply Constant Op Variable MissingInputError Type=TensorType"
_CLASSES = "compat.legacy.op_classes:"
_TENSOR_TYPES = "tensor: TensorType TensorVariable TensorConstant Variable Constant"
_TENSOR = (
    "tensor",
    "graph: Apply Op",
    ": shared _shared=shared",
    "compat.configuration: config",
    "compat.legacy.scalar: Elemwise",
    "compat.legacy.members: div_proxy",
    "compat.legacy.general: hashtype _tensor_py_operators tensor_from_scalar=view_op scalar_from_tensor=view_op",
    "graph: Tensor=TensorType",
    "compat.legacy.dialect",
    f"{_CLASSES} AdvancedIncSubtensor1 All Alloc AllocDiag AllocEmpty Any ARange Argmax DiffOp DimShuffle Dot",
    f"{_CLASSES} ExtractDiag Eye Flatten Join MaxAndArgmax Mean Nonzero Rebroadcast Reshape Shape SpecifyShape Split",
    f"{_CLASSES} Sum Tile Tri",
)
_NNET = ("compat.legacy.dialect: relu", f"{_CLASSES} Softmax LogSoftmax")
_SCAN = ("control: scan scan_checkpoints map reduce foldl foldr until", "gradient: clone")
_MODES = (
    "compile: Mode get_mode get_default_mode DebugMode=CompareMode",
    "compat.legacy.general: FAST_RUN FAST_COMPILE predefined_modes",
)
_IN_OUT = ("compile: In Out SymbolicInput=In SymbolicOutput=Out", "compat.legacy.general: Param")
_FUNCTION = (*_IN_OUT, "compile: function Function UnusedInputError pfunc=function")
_SHARED = ("compile: shared SharedVariable",)
_OPS = (
    "ops.foreign: as_op FromFunctionOp",
    "compat.legacy.optimizing: ViewOp",
    "compat.legacy.general: view_op deep_copy_op",
    f"{_CLASSES} Rebroadcast Shape Shape_i SpecifyShape",
    "tensor: shape specify_shape",
)
_CONFIG = ("compat.configuration: config change_flags", "compat.legacy.general: local_bitwidth")
_OPTIMIZERS = "compat.legacy.optimizing: local_optimizer OpRemove"
_REGISTER = (
    "compat.legacy.optimizing: register_canonicalize=register register_specialize=register register_stabilize=register"
)
_LINKERS = "compat.legacy.optimizing: CLinker=native_linker OpWiseCLinker=native_linker PerformLinker=python_linker"
_GPU = ("compat.legacy.gpu",)
_DNN = (*_GPU, "compat.legacy.dnn")
_SPARSE = "sparse: SparseTensorSharedVariable=SparseSharedVariable as_sparse=as_sparse_variable"
_NLINALG = (
    "tensor.nlinalg",
    f"{_CLASSES} AllocDiag Eig Eigh ExtractDiag QRFull QRIncomplete SVD TensorInv TensorSolve lstsq",
)
_SLINALG = ("tensor.slinalg", f"{_CLASSES} Eigvalsh")
_LINEAR_ALGEBRA = (*_NLINALG, *_SLINALG)

_SAME_PATH = """
    fft raw_random shared_randomstreams xlogx
    nnet.bn nnet.conv3d2d
    signal signal.conv signal.pool
"""

_BELOW_THEANO: dict[str, tuple[str, ...]] = {
    **{f"tensor.{path}": (f"tensor.{path}",) for path in _SAME_PATH.split()},
    "tensor": _TENSOR,
    "tensor.basic": _TENSOR,
    "tensor.blas": ("tensor: batched_dot",),
    "tensor.elemwise": (f"{_CLASSES} All Any DimShuffle Prod Sum", "compat.legacy.scalar: Elemwise", _TENSOR_TYPES),
    "tensor.extra_ops": ("tensor.extra_ops", f"{_CLASSES} CumOp CumprodOp CumsumOp DiffOp RepeatOp SearchsortedOp"),
    "tensor.nlinalg": _NLINALG,
    "tensor.slinalg": _SLINALG,
    "tensor.subtensor": ("tensor.subtensor", f"{_CLASSES} AdvancedIncSubtensor1"),
    "tensor.nnet": ("tensor.nnet", *_NNET, f"{_CLASSES} ConvOp"),
    "tensor.nnet.abstract_conv": ("tensor.nnet.abstract_conv", "compat.legacy.dialect: conv2d=abstract_conv2d"),
    "tensor.nnet.conv": ("tensor.nnet.conv", f"{_CLASSES} ConvOp"),
    "tensor.nnet.neighbours": ("tensor.nnet.neighbours", f"{_CLASSES} Images2Neibs"),
    "tensor.nnet.nnet": ("tensor.nnet.nnet", *_NNET),
    "tensor.opt": ("tensor.opt", "compat.legacy.general: make_vector", f"{_CLASSES} MakeVector Shape_i", _REGISTER),
    "tensor.sharedvar": ("tensor.sharedvar", ": tensor_constructor=shared scalar_constructor=shared"),
    "tensor.signal.downsample": ("tensor.signal.downsample", "compat.legacy.general: DownsampleFactorMax"),
    "tensor.nnet.sigm": ("tensor.nnet: sigmoid hard_sigmoid ultra_fast_sigmoid softplus", f"{_CLASSES} ScalarSigmoid"),
    "tensor.sort": ("tensor.sorting", f"{_CLASSES} ArgSortOp SortOp"),
    "tensor.type": ("compat.legacy.stored: TensorType",),
    "tensor.var": (_TENSOR_TYPES, "compat.legacy.general: _tensor_py_operators"),
    "compile": (*_FUNCTION, *_MODES, *_SHARED, *_OPS, "control: OpFromGraph", "compat.legacy.general: ProfileStats"),
    "compile.builders": ("control: OpFromGraph",),
    "compile.debugmode": ("compile: DebugMode=CompareMode",),
    "compile.function": _FUNCTION,
    "compile.function_module": _FUNCTION,
    "compile.io": _IN_OUT,
    "compile.mode": _MODES,
    "compile.nanguardmode": ("compile: NanGuardMode",),
    "compile.ops": _OPS,
    "compile.pfunc": _FUNCTION,
    "compile.profiling": ("compat.legacy.general: ProfileStats",),
    "compile.sharedvalue": _SHARED,
    "compat": ("compat.legacy.general: OrderedDict izip imap",),
    "compat.python2x": ("compat.legacy.general: OrderedDict",),
    "configdefaults": _CONFIG,
    "configparser": (*_CONFIG, "compat.configuration: _config_var_list"),
    "gof": (_GRAPH, "compat.legacy.gof", "compat.legacy.stored: Container", _OPTIMIZERS, _LINKERS),
    "gof.compilelock": ("compat.legacy.optimizing: set_lock_status",),
    "gof.null_type": ("gradient: NullType",),
    "gof.opt": (_OPTIMIZERS,),
    "gof.vm": ("compat.legacy.optimizing: VM_Linker=native_linker",),
    "gof.fg": ("graph: MissingInputError",),
    "gof.graph": (_GRAPH, "compat.legacy.gof"),
    "gof.link": ("compat.legacy.stored: Container",),
    "gof.op": ("graph: Op PureOp=Op", "compat.legacy.gof: get_test_value get_debug_values"),
    "gof.utils": ("compat.legacy.stored: scratchpad Scratchpad=scratchpad", "compat.legacy.gof: MethodNotDefined"),
    "gpuarray": _GPU,
    "gpuarray.basic_ops": _GPU,
    "gpuarray.dnn": _DNN,
    "gradient": ("gradient", f"{_CLASSES} ConsiderConstant DisconnectedGrad GradClip GradScale UndefinedGrad ZeroGrad"),
    "ifelse": ("control: ifelse", f"{_CLASSES} IfElse"),
    "misc": (),
    "misc.pkl_utils": ("compat.legacy.archives",),
    "misc.safe_asarray": ("compat.legacy.general: _asarray",),
    "printing": ("printing", "compat.legacy.general: Node min_informative_str var_descriptor=min_informative_str"),
    "sandbox": (),
    "sandbox.cuda": (*_GPU, "compat.legacy.stored: CudaNdarrayType"),
    "sandbox.cuda.basic_ops": _GPU,
    "sandbox.cuda.blas": ("compat.legacy.dnn: GpuCorrMM",),
    "sandbox.cuda.dnn": _DNN,
    "sandbox.cuda.rng_curand": ("tensor.shared_randomstreams: CURAND_RandomStreams=RandomStreams",),
    "sandbox.cuda.type": ("compat.legacy.stored: CudaNdarrayType",),
    "sandbox.cuda.var": ("compat.legacy.stored: CudaNdarraySharedVariable", "compat.legacy.gpu: CudaNdarrayVariable"),
    "sandbox.gpuarray": _GPU,
    "sandbox.gpuarray.basic_ops": _GPU,
    "sandbox.gpuarray.dnn": _DNN,
    "sandbox.linalg": _LINEAR_ALGEBRA,
    "sandbox.linalg.ops": _LINEAR_ALGEBRA,
    "sandbox.neighbours": ("tensor.nnet.neighbours",),
    "sandbox.rng_mrg": ("tensor.shared_randomstreams: MRG_RandomStreams MRG_RandomStream=MRG_RandomStreams",),
    "sandbox.softsign": ("tensor.nnet: softsign",),
    "scalar": ("compat.legacy.special", "compat.legacy.scalar"),
    "scalar.basic_scipy": ("compat.legacy.special",),
    "scalar.basic": ("compat.legacy.scalar",),
    "scan_module": _SCAN,
    "scan_module.scan": _SCAN,
    "scan_module.scan_op": ("ops.scan: Scan",),
    "scan_module.scan_utils": ("control: until equal_computations", "gradient: clone"),
    "scan_module.scan_views": _SCAN,
    "sparse": ("sparse", _SPARSE, "compat.legacy.general: enable_sparse"),
    "sparse.basic": ("sparse", _SPARSE),
    "sparse.sharedvar": (_SPARSE, ": sparse_constructor=shared"),
    "sparse.type": ("sparse: SparseType",),
    "tests": (),
    "tests.unittest_tools": ("gradient: verify_grad",),
    "updates": ("control: OrderedUpdates",),
    "version": ("compat.legacy.general: version short_version=version full_version=version",),
}

# Theano-PyMC 1.1, for which PyMC3 3.11 was written, renamed these.
_RENAMED = {
    "graph": "gof",
    "graph.fg": "gof.fg",
    "graph.op": "gof.op",
    "graph.opt": "gof.opt",
    "compile.function.types": "compile.function_module",
    "scan": "scan_module",
    "scan.op": "scan_module.scan_op",
    "scan.utils": "scan_module.scan_utils",
}
_BELOW_THEANO |= {new: _BELOW_THEANO[old] for new, old in _RENAMED.items()} | {
    "graph.basic": (*_BELOW_THEANO["gof.graph"], "compat.legacy.gof: graph_inputs=inputs vars_between walk"),
    "graph.utils": (*_BELOW_THEANO["gof.utils"], "compat.legacy.gof: TestValueError"),
    "tensor.random": (),
    "tensor.random.utils": ("tensor.shared_randomstreams: RandomStream=RandomStreams",),
}

MODULES: dict[str, tuple[str, ...]] = {
    "theano": (
        _GRAPH,
        *_FUNCTION,
        *_SHARED,
        *_SCAN,
        ": Mode NanGuardError audit pp pprint=pp",
        "control: OpFromGraph OrderedUpdates",
        "gradient: grad Lop Rop subgraph_grad",
        "ops.foreign: as_op",
        "tensor: dot get_scalar_constant_value",
        "compat.configuration: config change_flags",
        "compat.legacy.general: _asarray __version__=version",
    ),
    **{f"theano.{path}": entries for path, entries in _BELOW_THEANO.items()},
}

# What to use in place of names that symgraph lacks on purpose.
MISSING = {
    "sparse_grad": "Leave it out: w[indices] and T.inc_subtensor read and update only the rows named.",
    "sparse": "docs/sparse.md lists what there is. csm_properties and toarray give tensors to compute the rest on.",
    "typed_list": "Use a Python list of variables, or one padded tensor with a mask.",
    "d3viz": "Use theano.printing.pydotprint, or symgraph.to_networkx.",
    "MonitorMode monitormode": "To find a NaN, use mode='nanguard'. To see a value, use theano.printing.Print.",
    "profilemode ProfileMode": "Pass profile=True to theano.function, or set the flag profile.",
    "pkl_utils": "It has dump and load. Plain pickle also handles graphs of any depth.",
    "COp OpenMPOp": "symgraph does not run an Op's C code. Subclass theano.Op and write its perform method.",
    "optdb Optimizer toolbox": "Theano's optimiser is not here. To change a graph, call theano.clone(replace=...).",
    "FunctionGraph": "Walk a graph with theano.gof.graph.io_toposort, or read f.maker.fgraph.",
    "inplace": "Use the plain function in theano.tensor: symgraph reuses memory by itself.",
    "corr corr3d CorrMM conv3D Conv3D fftconv": "Use theano.tensor.nnet.conv2d or conv3d.",
    "complex cscalar cvector cmatrix zscalar zvector zmatrix angle": "Keep real and imaginary parts in two tensors.",
    "ctc": "Write the CTC recursion with theano.scan and T.logsumexp.",
}
