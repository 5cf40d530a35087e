"""The simulator's latency against Paddle's CPU inference, with the same number of threads."""

from __future__ import annotations

import os
from functools import partial

import paddle
from harness import Case, best_seconds, cases_from_command_line, print_mean
from paddle import inference

import ipu_bridge


def predictor(case: Case, one_dnn: bool) -> inference.Predictor:
    config = inference.Config(str(case.model), str(case.model.with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(len(os.sched_getaffinity(0)))
    (config.enable_mkldnn if one_dnn else config.disable_mkldnn)()
    return inference.create_predictor(config)


def main() -> None:
    ratios = []
    for case in cases_from_command_line(__doc__, "pir", "legacy"):
        inputs, rivals = case.inputs(), {}
        for one_dnn in (False, True):
            peer = predictor(case, one_dnn)
            run = partial(peer.run, [paddle.to_tensor(inputs[n]) for n in peer.get_input_names()])
            try:
                run()
                rivals[f"oneDNN {one_dnn}"] = run
            except (NotImplementedError, RuntimeError, ValueError):
                print(f"{case.name}: Paddle fails with oneDNN {one_dnn}")
        model = ipu_bridge.compile(case.model, example_inputs=inputs)
        seconds = best_seconds({"ours": partial(model.run, inputs), **rivals}, rounds=4)
        fastest = min(seconds[name] for name in rivals)
        ratios.append(seconds["ours"] / fastest)
        print(f"{case.name:<22} Paddle {fastest * 1e3:7.1f} ms  ours {ratios[-1]:.2f}x")
    print_mean("against the faster of Paddle with and without oneDNN", ratios)


if __name__ == "__main__":
    main()
