"""Each option is passed on, logged once or refused, and files of options are never executed."""

import pickle

import pytest
import torch

import ipu_bridge
from ipu_bridge.compat import poptorch
from ipu_bridge.compat.poptorch import logs, unsupported


def loaded(tmp_path, *lines):
    (tmp_path / "a.conf").write_text("\n".join(lines))
    return poptorch.Options().loadFromFile(tmp_path / "a.conf")


def test_options_become_our_keywords(tmp_path):
    options = poptorch.Options().randomSeed(7).enableExecutableCaching(tmp_path)
    options.setAvailableMemoryProportion({"IPU0": 0.3, "IPU1": 0.2})
    options.Precision.setPartialsType(torch.half).enableStochasticRounding(True)
    options.Training.setConvolutionDithering(True)
    off_chip = poptorch.TensorLocationSettings().useOnChipStorage(False)
    options.TensorLocations.setOptimizerLocation(off_chip)
    options._Popart.set("autoRecomputation", 1).setEngineOptions({"opt.useAutoloader": "true"})
    options._Popart.set("accumulateOuterFragmentSettings.excludedVirtualGraphs", ["0"])
    assert options._keywords(training=True) == {
        "seed": 7,
        "cache_dir": str(tmp_path),
        "available_memory_proportion": 0.2,
        "partials": "half",
        "stochastic_rounding": True,
        "offload_optimizer_state": True,
        "engine_options": {"opt.useAutoloader": "true"},
        "popart_options": {
            "autoRecomputation": "Standard",
            "accumulateOuterFragmentSettings.excludedVirtualGraphs": [0],
            "convolutionOptions.enableConvDithering": "true",
        },
    }
    module, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
    model = ipu_bridge.compile(module, example_inputs=x, **options._keywords(training=False))
    [y] = model.run({"input": x.numpy()}).values()
    torch.testing.assert_close(torch.tensor(y), module(x))


def test_an_option_for_speed_is_logged_once(caplog):
    logs.log_once.cache_clear()
    options = poptorch.Options()
    options._Popart.setPatterns({"TiedGather": True})
    assert options._keywords(training=True) == options._keywords(training=False) == {}
    assert caplog.text.count("ignores PopART's patterns,") == 1


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("Training.setAutomaticLossScaling(True)", "setAutomaticLossScaling"),
        ("Distributed.configureProcessId(0, 2)", "poprun"),
        ("_Popart.set('groupNormStridedChannelGrouping', True)", "groupNormStrided"),
        ("_Popart.set('accumulationFactor', 2)", "accumulationFactor"),
        ("_Popart.set('enableOutlinin', True)", "Did you mean enableOutlining"),
    ],
)
def test_what_would_change_results_is_refused(tmp_path, line, named):
    options = loaded(tmp_path, line)
    with pytest.raises(poptorch.Error, match=named):
        options._keywords(training=True)


def test_frozen_options_change_only_as_a_clone():
    options = poptorch.Options().deviceIterations(2)
    options._freeze()
    for change in (
        lambda o: o.deviceIterations(3),
        lambda o: o.Training.gradientAccumulation(3),
        lambda o: o.Precision.enableStochasticRounding(True),
        lambda o: o.setExecutionStrategy(poptorch.ShardedExecution()),
    ):
        with pytest.raises(AttributeError, match="frozen"):
            change(options)
        change(options.clone())
    assert options.toDict() == poptorch.Options().deviceIterations(2).toDict()
    clone = pickle.loads(pickle.dumps(options)).clone()
    clone.Precision.enableStochasticRounding(True)
    assert clone._keywords(training=True) == {"stochastic_rounding": True}


def test_bad_values_and_names_are_refused():
    options = poptorch.Options()
    with pytest.raises(ValueError, match="at least 1"):
        options.deviceIterations(0)
    with pytest.raises(AssertionError, match="must be int"):
        options.replicationFactor("2")
    with pytest.raises(AssertionError, match="Invalid option"):
        options.device_iteration = 2


def test_a_file_and_the_environment_set_options(tmp_path, monkeypatch):
    defaults = '{"Training.gradientAccumulation": 3, "outputMode": ["OutputMode.EveryN", 2]}'
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", defaults)
    options = loaded(
        tmp_path,
        "# a comment",
        "deviceIterations(4)  # another",
        "",
        "Precision.setPartialsType(dtype=torch.half)",
        "setExecutionStrategy(poptorch.ShardedExecution(poptorch.Stage('a').ipu(1)))",
    )
    assert (options.device_iterations, options.Training.gradient_accumulation) == (4, 3)
    assert (options.output_mode, options.output_return_period) == (poptorch.OutputMode.EveryN, 2)
    assert isinstance(options._execution_strategy, poptorch.ShardedExecution)
    assert options._keywords(training=False) == {"partials": "half"}


@pytest.mark.parametrize(
    "line",
    [
        "modelName(open('made', 'w').name)",
        "modelName('a'); open('made', 'w')",
        "modelName(torch.save(1, 'made'))",
        "clone.__globals__.clear()",
        "deviceIterations(2",
        "deviceIteration(2)",
        "deviceIterations()",
    ],
)
def test_a_file_holds_nothing_but_options(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(poptorch.ConfigFileError, match=r"line 2 of a\.conf"):
        loaded(tmp_path, "deviceIterations(1)", line)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", unsupported.WAYS_OUT)
def test_an_unsupported_name_fails_when_it_is_used(name):
    stand_in = getattr(poptorch, name)
    with pytest.raises(ipu_bridge.Error, match=f"does not support poptorch.{name}"):
        stand_in()
