#include "options.hpp"

#include <locale>
#include <map>
#include <set>
#include <sstream>
#include <stdexcept>

namespace ipu_bridge {
namespace {

template <class Field> void assign(Field &field, const Words &words) {
  std::istringstream text(words.at(0));
  text.imbue(std::locale::classic());
  if (!(text >> std::boolalpha >> field))
    throw std::invalid_argument("it cannot hold the value " + words.at(0));
}

void assign(std::string &field, const Words &words) { field = words.at(0); }

void assign(std::set<std::string> &field, const Words &words) { field = {words.begin(), words.end()}; }

void assign(nonstd::optional<Words> &field, const Words &words) { field = words; }

void assign(popart::SessionOptions::NumIOTiles &field, const Words &words) {
  int count = 0;
  assign(count, words);
  field = count;
}

template <class Item> void assign(std::vector<Item> &field, const Words &words) {
  field.resize(words.size());
  for (std::size_t index = 0; index < words.size(); ++index)
    assign(field[index], Words{words[index]});
}

template <class Enum> void choose(Enum &field, const std::map<std::string, Enum> &values, const Words &words) {
  const auto found = values.find(words.at(0));
  if (found == values.end())
    throw std::invalid_argument("it has no value " + words.at(0));
  field = found->second;
}

} // namespace

#define OPTION(field) \
  if (name == #field) \
    return assign(options.field, words);
#define TABLE(field) \
  if (const std::string prefix = #field "."; name.rfind(prefix, 0) == 0) \
    return assign(options.field[name.substr(prefix.size())], words);
#define CHOICE(field, ...) \
  if (name == #field) { \
    using Enum = decltype(options.field); \
    return choose<Enum>(options.field, {__VA_ARGS__}, words); \
  }
#define VALUE(value) {#value, Enum::value}
#define TENSOR_LOCATION(group) \
  CHOICE(group.location.storage, VALUE(OnChip), VALUE(OffChip)) \
  CHOICE(group.location.loadTileSet, VALUE(Compute), VALUE(IO)) \
  CHOICE(group.location.storageTileSet, VALUE(Compute), VALUE(IO)) \
  CHOICE(group.location.replicatedTensorSharding, VALUE(Off), VALUE(On)) \
  OPTION(group.minElementsForOffChip) \
  OPTION(group.minElementsForReplicatedTensorSharding)

static void setField(popart::SessionOptions &options, const std::string &name, const Words &words) {
  OPTION(logDir)
  OPTION(dotChecks)
  OPTION(firstDotOp)
  OPTION(finalDotOp)
  OPTION(dotOpNames)
  OPTION(exportPoplarComputationGraph)
  OPTION(exportPoplarVertexGraph)
  OPTION(separateCallOpPdfs)
  OPTION(enableOutlining)
  OPTION(enableOutliningCopyCostPruning)
  OPTION(outlineThreshold)
  OPTION(outlineSequenceBreakCost)
  CHOICE(subgraphCopyingStrategy, VALUE(OnEnterAndExit), VALUE(JustInTime))
  CHOICE(autoRecomputation, VALUE(None), VALUE(Standard), VALUE(NormOnly), VALUE(Pipeline),
         VALUE(RecomputeAll))
  CHOICE(mergeVarUpdate, VALUE(None), VALUE(All), VALUE(AutoLoose), VALUE(AutoTight))
  OPTION(mergeVarUpdateMemThreshold)
  OPTION(looseThresholdAtPeak)
  OPTION(rearrangeAnchorsOnHost)
  OPTION(rearrangeStreamsOnHost)
  OPTION(enablePrefetchDatastreams)
  OPTION(defaultBufferingDepth)
  OPTION(defaultPrefetchBufferingDepth)
  TABLE(bufferingDepthMap)
  TABLE(prefetchBufferingDepthMap)
  OPTION(enableNonStableSoftmax)
  OPTION(enableReplicatedGraphs)
  OPTION(enableGradientAccumulation)
  CHOICE(accumulationAndReplicationReductionType, VALUE(Sum), VALUE(Mean), VALUE(NoReduction))
  CHOICE(meanAccumulationAndReplicationReductionStrategy, VALUE(Running), VALUE(Post))
  OPTION(replicatedGraphCount)
  OPTION(accumulationFactor)
  CHOICE(virtualGraphMode, VALUE(Off), VALUE(Manual), VALUE(Auto), VALUE(ExecutionPhases))
  OPTION(virtualGraphSplitRatios)
  OPTION(enablePipelining)
  CHOICE(syntheticDataMode, VALUE(Off), VALUE(Zeros), VALUE(RandomNormal), VALUE(RandomUniform))
  OPTION(instrumentWithHardwareCycleCounter)
  OPTION(disableGradAccumulationTensorStreams)
  OPTION(disableOptimizerStateTensorStreams)
  OPTION(compileEngine)
  OPTION(constantWeights)
  OPTION(enableEngineCaching)
  OPTION(enableVariablesCaching)
  OPTION(cachePath)
  OPTION(enableFloatingPointChecks)
  OPTION(enableStochasticRounding)
  OPTION(executionPhaseSettings.phases)
  OPTION(executionPhaseSettings.stages)
  CHOICE(executionPhaseSettings.weightIOSchedule, VALUE(Preload), VALUE(OnDemand))
  CHOICE(executionPhaseSettings.activationIOSchedule, VALUE(Preload), VALUE(OnDemand))
  CHOICE(executionPhaseSettings.optimizerStateIOSchedule, VALUE(Preload), VALUE(OnDemand))
  CHOICE(executionPhaseSettings.accumulatorIOSchedule, VALUE(Preload), VALUE(OnDemand))
  CHOICE(executionPhaseSettings.schedule, VALUE(Interleaving), VALUE(Batch), VALUE(BatchClusteredIO))
  CHOICE(accumulateOuterFragmentSettings.schedule, VALUE(Scheduler), VALUE(Serial),
         VALUE(OverlapCycleOptimized), VALUE(OverlapMemoryOptimized))
  OPTION(accumulateOuterFragmentSettings.excludedVirtualGraphs)
  OPTION(explicitRecomputation)
  OPTION(numIOTiles)
  OPTION(aliasZeroCopy)
  OPTION(batchSerializationSettings.factor)
  OPTION(batchSerializationSettings.concatOnVirtualGraphChange)
  OPTION(batchSerializationSettings.concatOnExecutionPhaseChange)
  OPTION(batchSerializationSettings.concatOnPipelineStageChange)
  CHOICE(batchSerializationSettings.transformContext, VALUE(Fwd), VALUE(Bwd))
  CHOICE(batchSerializationSettings.method, VALUE(UnrollDynamic), VALUE(UnrollStatic), VALUE(Loop))
  CHOICE(batchSerializationSettings.batchSchedule, VALUE(Scheduler), VALUE(Isomorphic), VALUE(OverlapOnIo),
         VALUE(OverlapOnCompute))
  CHOICE(autodiffSettings.stitchStrategy, VALUE(RecomputeMinimal), VALUE(RecomputeAllNonInputs),
         VALUE(AddFwdOutputs), VALUE(SafeAddFwdOutputs))
  OPTION(delayVarUpdates)
  OPTION(scheduleNonWeightUpdateGradientConsumersEarly)
  OPTION(enableFullyConnectedPass)
  OPTION(enableSerializedMatmuls)
  OPTION(partialsTypeMatMuls)
  OPTION(enableStableNorm)
  TABLE(engineOptions)
  TABLE(convolutionOptions)
  TABLE(lstmOptions)
  TABLE(matmulOptions)
  TABLE(reportOptions)
  TABLE(gclOptions)
  TABLE(experimentalSettings.customTransformApplierSettings)
  OPTION(experimentalSettings.createHostTransferableTensorWithOffset)
  OPTION(customCodelets)
  OPTION(updatableNamedBuffers)
  OPTION(customCodeletCompileFlags)
  OPTION(timeLimitScheduler)
  OPTION(swapLimitScheduler)
  OPTION(serializedPoprithmsShiftGraphsDir)
  OPTION(kahnTieBreaker)
  OPTION(transitiveClosureOptimizationThreshold)
  OPTION(decomposeGradSum)
  OPTION(replicatedCollectivesSettings.prepareScheduleForMergingCollectives)
  OPTION(replicatedCollectivesSettings.mergeAllReduceCollectives)
  OPTION(replicatedCollectivesSettings.mergeReduceScatterCollectives)
  OPTION(replicatedCollectivesSettings.mergeAllGatherCollectives)
  OPTION(enableDistributedReplicatedGraphs)
  OPTION(globalReplicationFactor)
  OPTION(globalReplicaOffset)
  OPTION(groupHostSync)
  OPTION(strictOpVersions)
  OPTION(opxAliasChecking)
  OPTION(opxModifyChecking)
  OPTION(useHostCopyOps)
  OPTION(enableEfficientOverlapIOTopoCons)
  OPTION(enableLoadAndOffloadRNGState)
  OPTION(automaticLossScalingSettings.enabled)
  OPTION(automaticLossScalingSettings.binEdgeLocation)
  OPTION(automaticLossScalingSettings.thresholdUpperCountProportion)
  OPTION(automaticLossScalingSettings.toTrackTensors)
  OPTION(automaticLossScalingSettings.updatePeriod)
  CHOICE(automaticLossScalingSettings.gradientTensorTrackingMethod,
         VALUE(AllNonViewChangingGradientTensors), VALUE(ConvAndMatmulGradients),
         VALUE(GradientsOfUserSpecifiedTensors))
  OPTION(developerSettings.timePartitionLoggerThresholdPercentage)
  OPTION(enableSupportedDataTypeCasting)
  OPTION(enableExplicitMainLoops)
  OPTION(groupNormStridedChannelGrouping)
  OPTION(compilationProgressTotal)
  OPTION(enableMergeExchange)
  OPTION(ensureFp32LossScaleTensor)
  OPTION(enableInplaceAmbiguityChecking)
  OPTION(createImplicitPipeliningFwdOnlyProgram)
  OPTION(throwIfLog2ScaleTensorNotInRange)
  OPTION(enableConstantFoldingOfMultipleConsumers)
  OPTION(useLoopCandidateCreator)
  OPTION(stashAllTensorsInferencePipeline)
  TENSOR_LOCATION(activationTensorLocationSettings)
  TENSOR_LOCATION(weightTensorLocationSettings)
  TENSOR_LOCATION(optimizerStateTensorLocationSettings)
  TENSOR_LOCATION(accumulatorTensorLocationSettings)
  throw std::invalid_argument("PopART has no such option");
}

void setOption(popart::SessionOptions &options, const std::string &name, const Words &words) {
  try {
    setField(options, name, words);
  } catch (const std::invalid_argument &error) {
    throw OptionError("popart_options: cannot set " + name + ": " + error.what() + ".");
  }
}

} // namespace ipu_bridge
