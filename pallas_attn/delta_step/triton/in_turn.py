"""The kernel that takes each token in turn through a tile of the state, in exact float32."""

from pallas_attn.delta_step.algebra import Options, read, write
from pallas_attn.delta_step.triton.program import Config, Operands, Program, Results
from pallas_attn.gpu.triton.idioms import store


def kernel(options: Options, config: Config, operands: Operands, results: Results) -> None:
    program = Program(config, operands, results)
    # All loads come first, so that they wait for memory together. None could move up past a store.
    state = program.load_state()
    tokens = [program.load_token(number) for number in range(program.time)]
    for number, token in enumerate(tokens):
        state = write(options, state, token)
        # The state leaves while its read is summed.
        if program.commit is not None:
            program.store_state(state, program.commit == number + 1)
        elif number + 1 == program.time:
            program.store_state(state)
        out = results.out.at[program.row, program.zero + number, program.head, program.columns]
        store(out, program.finished(read(options, state, token)), mask=program.real_columns)
