#include "session.hpp"

#include <stdexcept>

#include <popart/dataflow.hpp>

namespace ipu_bridge {
namespace {

popart::SessionOptions sessionOptions(const Settings &settings) {
  popart::SessionOptions options;
  options.enableStableNorm = true; // the one-pass variance cancels in half precision
  options.constantWeights = settings.constantWeights;
  options.partialsTypeMatMuls = settings.partials;
  options.convolutionOptions["partialsType"] = settings.partials;
  options.enableReplicatedGraphs = settings.replicas > 1;
  options.replicatedGraphCount = settings.replicas;
  options.enablePipelining = settings.pipelining;
  options.enableGradientAccumulation = settings.accumulation > 1;
  options.accumulationFactor = settings.accumulation;
  options.accumulationAndReplicationReductionType = popart::ReductionType::Mean;
  if (settings.sharded)
    options.virtualGraphMode = popart::VirtualGraphMode::Manual;
  if (settings.recompute)
    options.autoRecomputation = settings.pipelining ? popart::RecomputationType::Pipeline
                                                    : popart::RecomputationType::Standard;
  // Always set, because PopART's defaults follow POPART_CACHE_DIR, where all models share keys.
  options.enableEngineCaching = !settings.cachePath.empty();
  if (options.enableEngineCaching)
    options.cachePath = settings.cachePath;
  if (settings.globalReplicas > 0) {
    options.enableDistributedReplicatedGraphs = true;
    options.globalReplicationFactor = settings.globalReplicas;
    options.globalReplicaOffset = settings.replicaOffset;
  }
  for (const auto &[name, words] : settings.options)
    setOption(options, name, words);
  return options;
}

popart::AnchorReturnType returnType(const Settings &settings) {
  if (settings.overlap)
    return popart::AnchorReturnType("All", popart::TileSet::IO, popart::ExchangeStrategy::OverlapInnerLoop);
  return popart::AnchorReturnType("All");
}

} // namespace

Session::Session(const std::string &model, const std::vector<std::string> &anchors, Device device,
                 const Settings &settings, const std::optional<OptimizerSettings> &optimizer)
    : microBatches_(static_cast<std::size_t>(settings.batchesPerStep) *
                    static_cast<std::size_t>(settings.accumulation * settings.replicas)) {
  const popart::DataFlow flow(settings.batchesPerStep, anchors, returnType(settings));
  const popart::InputShapeInfo shapes; // they are all in the model
  auto options = sessionOptions(settings);
  if (optimizer) {
    adaptOptions(*optimizer, options);
    auto training = popart::TrainingSession::createFromOnnxModel(
        model, flow, anchors.at(0), *makeOptimizer(*optimizer), device, shapes, options,
        patternsFor(*optimizer));
    training_ = training.get();
    session_ = std::move(training);
  } else {
    popart::Patterns patterns;
    // Otherwise the lookup lays the table out, and the product rearranges all of it in each run.
    if (settings.tiedGather)
      patterns.enablePattern("TiedGather", true);
    session_ = popart::InferenceSession::createFromOnnxModel(model, flow, device, shapes, options,
                                                             patterns);
  }
  session_->prepareDevice(/*loadEngine=*/false);
}

void Session::load(Device device) {
  session_->setDeviceInfo(std::move(device));
  session_->loadEngineAndConnectStreams();
}

bool Session::hasTensor(const std::string &name) const { return session_->hasInfo(name); }

// PopART checks sizes on the first run only, and would then write past the end of a buffer.
void Session::check(const std::string &name, const PopartArray &array, std::size_t copies) const {
  const popart::TensorInfo expected = session_->getInfo(name);
  if (array.dataType() != expected.dataType() ||
      array.nelms() != copies * static_cast<std::size_t>(expected.nelms()))
    throw InputError("The buffer for '" + name + "' has another type or size than PopART's tensor");
}

void Session::run(Arrays &inputs, Arrays &outputs) {
  const auto references = [this](Arrays &arrays) {
    std::map<popart::TensorId, popart::IArray &> found;
    for (auto &[name, array] : arrays) {
      check(name, array, microBatches_);
      found.emplace(name, array);
    }
    return found;
  };
  popart::StepIO io(references(inputs), references(outputs));
  session_->run(io);
}

popart::WeightsIO Session::weightsIo(Arrays &weights) const {
  popart::WeightsIO io;
  for (auto &[name, array] : weights) {
    check(name, array, 1); // PopART itself would skip a name that it does not know
    io.insert(name, {array.data(), session_->getInfo(name)});
  }
  return io;
}

void Session::readWeights(Arrays &weights) {
  session_->weightsToHost();
  session_->readWeights(weightsIo(weights));
}

void Session::writeWeights(Arrays &weights) {
  if (!weights.empty()) // PopART refuses the call if all weights are constants
    session_->writeWeights(weightsIo(weights));
  session_->weightsFromHost();
}

void Session::setOptimizer(const OptimizerSettings &optimizer) {
  if (!training_)
    throw std::logic_error("an inference session has no optimizer");
  training_->updateOptimizerFromHost(makeOptimizer(optimizer).get());
}

void Session::setSeed(std::uint64_t seed) { session_->setRandomSeed(seed); }

} // namespace ipu_bridge
