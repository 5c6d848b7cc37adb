"""Translate one PTX instruction to C++ over `native/ptx_ops.h`, where each register is a u64 of raw bits.

An instruction or modifier that is not listed here is an error, never a guess.
"""

import re

ARITHMETIC = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}", "mov": "{0}"}
INTEGER_FORMS = ARITHMETIC | {
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "cnot": "!{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "div": "quotient({0}, {1})",
    "rem": "remainder_of({0}, {1})",
    "popc": "__builtin_popcountll({0})",
    "clz": "{0} ? __builtin_clzll({0}) - 64 + {bits} : {bits}",
    "brev": "reverse_bits({0})",
    "prmt": "permute_bytes({0}, {1}, {2})",
}
FLOAT_FORMS = ARITHMETIC | {  # {f} is the suffix of C's float functions
    "div": "{0} / {1}",
    "rcp": "1 / {0}",
    "min": "min_number({0}, {1})",
    "max": "max_number({0}, {1})",
    "abs": "__builtin_fabs{f}({0})",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "ex2": "__builtin_exp2({0})",
    "lg2": "__builtin_log2({0})",
    "sin": "__builtin_sin({0})",
    "cos": "__builtin_cos({0})",
    "tanh": "__builtin_tanh({0})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
}
COMPARISONS = {
    "eq": "a == b",
    "ne": "a < b || a > b",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
    "lo": "a < b",
    "ls": "a <= b",
    "hi": "a > b",
    "hs": "a >= b",
    "equ": "!(a < b || a > b)",
    "neu": "a != b",
    "ltu": "!(a >= b)",
    "leu": "!(a > b)",
    "gtu": "!(a <= b)",
    "geu": "!(a < b)",
    "nan": "a != a || b != b",
    "num": "a == a && b == b",
}
FLOAT_TESTS = {
    "finite": "__builtin_isfinite({0})",
    "infinite": "__builtin_isinf({0})",
    "number": "{0} == {0}",
    "notanumber": "{0} != {0}",
}
UPDATES = {  # of atomics and warp reductions
    "add": "old + b",
    "max": "old > b ? old : b",
    "min": "old < b ? old : b",
    "or": "old | b",
    "and": "old & b",
    "xor": "old ^ b",
    "exch": "b",
    "inc": "old >= b ? 0 : old + 1",
    "cas": "old == b ? c : old",
}
VOTES = {"ballot": "ballot({mask}, {0})", "any": "!!ballot({mask}, {0})", "all": "!ballot({mask}, !{0})"}
BLOCK_VOTES = {"popc": "sim_barrier({0})", "or": "!!sim_barrier({0})", "and": "!sim_barrier(!{0})"}
TO_INTEGRAL = {"rni": "roundeven", "rmi": "floor", "rpi": "ceil", "rzi": "trunc"}
DIRECTED_ROUNDINGS = ["rm", "rp", "rz"]
SHUFFLES = ["up", "down", "bfly", "idx"]
MODIFIERS = {
    *"rn approx full ftz sat NaN lo hi wide cc l r wrap clamp shiftamt".split(),
    *"uni sync aligned warp red to v2 v4 global shared local param const".split(),
    *"nc ca cg cs volatile gl cta gpu sys sc relaxed acq_rel".split(),
    *(*COMPARISONS, *FLOAT_TESTS, *UPDATES, *VOTES, *BLOCK_VOTES, *TO_INTEGRAL, *DIRECTED_ROUNDINGS, *SHUFFLES),
}
TYPE = re.compile(r"[bsu](8|16|32|64)|f32|f64|pred")
HALF_CONVERSIONS = {  # whole opcodes: there is no other instruction on half precision
    "cvt.f32.f16": "PUT_f32(f32(f16{{u16({0})}}))",
    "cvt.rn.f16.f32": "f16::nearest(GET_f32({0}))",
    "cvt.rn.bf16.f32": "bf16::nearest(GET_f32({0}))",
}


def operand(text):
    """The C++ for a register, a name or a literal, as raw bits."""
    if special := re.fullmatch(r"%(n?tid|n?ctaid)\.([xyz])", text):
        return f"sim_ids()->{special[1]}.{special[2]}"
    if re.fullmatch(r"0[fFdD][0-9A-Fa-f]+", text):
        return f"0x{text[2:]}ull"
    if re.fullmatch(r"-?\d\w*", text):
        return text.rstrip("U") + "ull"
    if text.startswith("!"):
        return "!" + operand(text[1:])
    return {"%laneid": "sim_ids()->lane", "WARP_SZ": "32"}.get(text) or "v_" + text.replace("%", "R")


def get(as_type, raw):
    """The C++ for the value that raw bits hold."""
    return f"GET_{as_type}({raw})" if as_type.startswith("f") else f"{as_type}({raw})"


def put(as_type, value):
    """The C++ for the raw bits of a value."""
    return f"PUT_{as_type}({value})" if as_type.startswith("f") else f"u64({value})"


def split_list(text):
    return [item.strip() for item in text.strip("{}()").split(",") if item.strip()]


class Instruction:
    """`cvt.rn.f32.s32 %f1, %r2` has the name `cvt`, the modifier `rn`, two types and two arguments."""

    def __init__(self, text, jump_tables):
        self.text = text
        self.jump_tables = jump_tables
        opcode, *rest = text.split(maxsplit=1)
        self.name, *parts = opcode.split(".")
        self.types = [part.replace("b", "u") for part in parts if TYPE.fullmatch(part)]
        self.modifiers = [part for part in parts if not TYPE.fullmatch(part)]
        self.arguments = [item.strip() for item in re.findall(r"\s*(\{[^}]*\}|\([^)]*\)|[^,]+)", "".join(rest))]
        self.type = self.types[-1] if self.types else ""
        self.bits = int(self.type[1:]) if self.type[1:].isdigit() else 1
        self.rounding = self.choose(DIRECTED_ROUNDINGS)
        self.require(MODIFIERS.issuperset(self.modifiers))

    def require(self, condition):
        if not condition:
            raise NotImplementedError(self.text)

    def has(self, modifier):
        return modifier in self.modifiers

    def choose(self, options):
        """The first modifier that is among `options`, or None."""
        return next((modifier for modifier in self.modifiers if modifier in options), None)

    def raw(self, position):
        return operand(self.arguments[position])

    def value(self, position, as_type=None):
        as_type = as_type or self.type
        value = get(as_type, self.raw(position))
        if self.has("ftz") and as_type.startswith("f"):
            value = f"ftz({value})"
        return f"pin({value})" if self.rounding else value

    def sources(self):
        return [self.value(position) for position in range(1, len(self.arguments))]

    def address(self, position):
        base, _, offset = self.arguments[position].strip("[] ").partition("+")
        total = f"{operand(base)} + {offset or 0}"
        return f"({self.type} *)" + (f"(sim_shared + s32({total}))" if self.has("shared") else f"({total})")

    def assign(self, value, as_type=None):
        """The statement that stores `value` in the first argument."""
        as_type = as_type or self.type
        value = f"{as_type}({value})"
        for modifier in ("ftz", "sat"):
            if self.has(modifier) and as_type.startswith("f"):
                value = f"{modifier}({value})"
        if self.rounding:
            return f"fesetround(round_{self.rounding}); {self.raw(0)} = {put(as_type, f'pin({value})')}; fesetround(0);"
        return f"{self.raw(0)} = {put(as_type, value)};"


TRANSLATORS = {
    "bra": lambda op: f"goto {op.raw(0)};",
    "ret": lambda op: "return;",
    "trap": lambda op: 'sim_fault(719, "trap");',
    "membar": lambda op: ";",  # memory is always coherent here
    "fence": lambda op: ";",
    "selp": lambda op: op.assign(f"{op.raw(3)} ? {op.value(1)} : {op.value(2)}"),
    "testp": lambda op: op.assign(FLOAT_TESTS[op.choose(FLOAT_TESTS)].format(op.value(1)), "pred"),
    "vote": lambda op: op.assign(VOTES[op.choose(VOTES)].format(op.raw(1), mask=op.raw(2))),
}


def translates(*names):
    def register(translator):
        TRANSLATORS.update(dict.fromkeys(names, translator))
        return translator

    return register


def translate_instruction(text, jump_tables):
    opcode, *arguments = text.replace(",", " ").split()
    if opcode in HALF_CONVERSIONS:
        target, source = map(operand, arguments)
        return f"{target} = {HALF_CONVERSIONS[opcode].format(source)};"
    op = Instruction(text, jump_tables)
    return TRANSLATORS.get(op.name, arithmetic)(op)


@translates("brx")
def jump_by_index(op):
    labels = op.jump_tables[op.arguments[1]]
    cases = "".join(f"case {index}: goto {operand(label)};" for index, label in enumerate(labels))
    return f'switch (u32({op.raw(0)})) {{ {cases} default: sim_fault(719, "jump outside its table"); }}'


@translates("call")
def call(op):
    (function,) = (argument for argument in op.arguments if not argument.startswith("("))
    passed = [operand(item) for argument in op.arguments if argument != function for item in split_list(argument)]
    return f"f_{function}({', '.join(passed)});"


@translates("bar", "barrier")
def barrier(op):
    if op.has("warp"):
        return f"sim_syncwarp({op.raw(0)});"
    if op.has("red"):
        op.require(op.arguments[1:-1] == ["0"])
        return op.assign(BLOCK_VOTES[op.choose(BLOCK_VOTES)].format(op.raw(2)))
    op.require(op.has("sync") and op.arguments == ["0"])
    return "sim_barrier(false);"


@translates("shfl")
def shuffle(op):
    result, _, in_range = op.arguments[0].partition("|")
    arguments = ", ".join(map(operand, op.arguments[1:]))
    statement = f"u64 valid; {operand(result)} = shuffle(shuffle_{op.choose(SHUFFLES)}, {arguments}, valid);"
    return statement + (f"{operand(in_range)} = valid;" if in_range else "")


@translates("redux")
def reduce_warp(op):
    op.require(op.type in ("u32", "s32"))
    combine = f"[]({op.type} old, {op.type} b) {{ return {UPDATES[op.choose(UPDATES)]}; }}"
    return op.assign(f"reduce_warp({op.raw(2)}, {op.value(1)}, {combine})")


@translates("ld", "st")
def load_or_store(op):
    is_load = op.name == "ld"
    registers = split_list(op.arguments[0 if is_load else 1])
    statements = [f"{op.type} *p = {op.address(1 if is_load else 0)};"]
    if not op.choose(["param", "local"]):
        kind = ("SIM_READ" if is_load else "SIM_WRITE") + (" | SIM_VOLATILE" if op.has("volatile") else "")
        kind += " | SIM_NONCOHERENT" if op.has("nc") else ""
        if not is_load:
            values = ", ".join(get(op.type, operand(register)) for register in registers)
            statements.append(f"const {op.type} stored[] = {{{values}}};")
        statements.append(f"sim_access(p, {op.bits // 8 * len(registers)}, {kind}{'' if is_load else ', stored'});")
    for index, register in enumerate(registers):
        if register != "_":
            raw, item = operand(register), f"p[{index}]"
            statements.append(f"{raw} = {put(op.type, item)};" if is_load else f"{item} = {get(op.type, raw)};")
    return " ".join(statements)


@translates("atom", "red")
def atomic(op):
    has_result = op.name == "atom"
    first = 1 if has_result else 0
    return (
        f"{op.type} *p = {op.address(first)}; sim_access(p, {op.bits // 8}, SIM_WRITE | SIM_ATOMIC);"
        f"{op.type} old = *p, b = {op.value(first + 1)}, c = {op.value(-1)}; *p = {UPDATES[op.choose(UPDATES)]};"
    ) + (op.assign("old") if has_result else "")


@translates("cvta")
def convert_address(op):
    if not op.has("shared"):
        return op.assign(op.raw(1))
    return op.assign(f"{op.raw(1)} {'-' if op.has('to') else '+'} u64(sim_shared)")


@translates("mov")
def move(op):
    target, source = op.arguments
    if "{" not in target + source:
        return arithmetic(op)
    parts = split_list(target if "{" in target else source)
    width = op.bits // len(parts)
    if "{" in source:
        return op.assign(" | ".join(f"u64(u{width}({operand(part)})) << {i * width}" for i, part in enumerate(parts)))
    pieces = [f"{operand(part)} = u{width}(whole >> {i * width});" for i, part in enumerate(parts) if part != "_"]
    return f"u64 whole = {op.raw(1)}; {' '.join(pieces)}"


@translates("cvt")
def convert(op):
    target, value = op.types[0], op.value(1)
    to_integer = not target.startswith("f")
    if rounding := op.choose(TO_INTEGRAL):
        rounded = f"__builtin_{TO_INTEGRAL[rounding]}({value})"
        if not to_integer:
            return op.assign(rounded, target)
        # NaN becomes 0, or the top bit when either side is 64 bits wide.
        for_nan = f"{target}(1ull << {int(target[1:]) - 1})" if "64" in op.type + target else "0"
        return op.assign(f"{value} != {value} ? {for_nan} : saturate<{target}>({rounded})", target)
    if to_integer and op.has("sat"):
        value = f"saturate<{target}>(s128({value}))"
    return op.assign(value, target)


@translates("setp", "set")
def compare(op):
    op.require(len(op.arguments) == 3 and "|" not in op.arguments[0])
    operands = f"{op.type} a = {op.value(1)}, b = {op.value(2)};"
    holds = COMPARISONS[op.choose(COMPARISONS)]
    if op.name == "setp":
        return operands + op.assign(holds, "pred")
    return operands + op.assign(f"({holds}) ? {1 if op.types[0] == 'f32' else -1} : 0", op.types[0])


@translates("shl", "shr")
def shift(op):
    widened = f"{op.type[0]}128({op.value(1)})"
    direction = "<<" if op.name == "shl" else ">>"
    return f"u32 n = {op.raw(2)};" + op.assign(f"{widened} {direction} (n < 64 ? n : 64)")


@translates("shf")
def funnel_shift(op):
    amount = f"({op.value(3)} & 31)" if op.has("wrap") else f"({op.value(3)} < 32 ? {op.value(3)} : 32)"
    pair = f"(u64({op.value(2)}) << 32 | {op.value(1)})"
    return op.assign(f"{pair} << {amount} >> 32" if op.has("l") else f"{pair} >> {amount}")


@translates("bfe")
def extract_field(op):
    return op.assign(f"extract_field({op.value(1)}, {op.raw(2)}, {op.raw(3)})")


@translates("bfi")
def insert_field(op):
    return op.assign(f"insert_field({op.value(1)}, {op.value(2)}, {op.raw(3)}, {op.raw(4)})")


@translates("bfind")
def find_top_bit(op):
    return op.assign(f"find_top_bit({op.value(1)}, {int(op.has('shiftamt'))})", "u32")


def arithmetic(op):
    if op.type.startswith("f"):
        op.require(op.name in FLOAT_FORMS)
        sources = op.sources()
        op.require(op.name not in ("min", "max") or len(sources) == 2)
        result = FLOAT_FORMS[op.name].format(*sources, f="f" if op.bits == 32 else "")
        if op.has("NaN"):
            result = f"__builtin_isunordered({sources[0]}, {sources[1]}) ? GET_f32(0x7FFFFFFF) : {result}"
        return op.assign(result)
    op.require(not op.has("sat"))
    if op.name in ("mul", "mad", "madc", "addc", "subc") or op.has("cc"):
        return wide_arithmetic(op)
    op.require(op.name in INTEGER_FORMS)
    form = "!{0}" if (op.name, op.type) == ("not", "pred") else INTEGER_FORMS[op.name]
    return op.assign(form.format(*op.sources(), bits=op.bits))


def wide_arithmetic(op):
    """Products, and sums that take or give a carry, done in 128 bits."""
    double_type = f"{op.type[0]}{2 * op.bits}"
    result_type = double_type if op.has("wide") else op.type
    terms = [op.value(1), op.value(2)]
    if op.name in ("mul", "mad") and not op.choose(["hi", "cc"]):  # most products, and quicker to compile in 64 bits
        addend = f" + {op.raw(3)}" if op.name == "mad" else ""
        return op.assign(f"u64({terms[0]}) * u64({terms[1]}){addend}", result_type)
    if op.name in ("mul", "mad", "madc"):
        terms = [f"{double_type}(u128({terms[0]}) * u128({terms[1]})) >> {op.bits if op.has('hi') else 0}"]
        if op.name != "mul":
            terms.append(op.value(3, result_type))
    terms = [f"u128(u{result_type[1:]}({term}))" for term in terms]
    if op.name in ("madc", "addc", "subc"):
        terms.append("carry")
    total = (" - " if op.name in ("sub", "subc") else " + ").join(terms)
    carry_out = f"carry = total >> {op.bits} & 1;" if op.has("cc") else ""
    return f"u128 total = {total}; {op.assign('total', result_type)} {carry_out}"
