"""The public losses and their inputs. Saved configs name these classes, so the names never change."""

from nemo_lite.losses.anchored import APODownLoss, APOZeroLoss, BCOPairLoss, NCAPairLoss, SPPOHardLoss
from nemo_lite.losses.distillation import JSDLoss
from nemo_lite.losses.heads import BradleyTerryLoss, ClassificationLoss
from nemo_lite.losses.inputs import (
    LabelledOutputs,
    PairLogProbs,
    PairRewards,
    SampledLogProbs,
    TokenLogProbs,
    UnpairedLogProbs,
)
from nemo_lite.losses.margin import (
    DiscoPOPLoss,
    EXOPairLoss,
    HingeLoss,
    IPOLoss,
    RobustLoss,
    SigmoidLoss,
    SigmoidNormLoss,
    UDPOLoss,
)
from nemo_lite.losses.mix import MixLoss
from nemo_lite.losses.policy import CISPOLoss, DAPOLoss, DrGRPOLoss, GRPOLoss, GSPOLoss, SAPOLoss
from nemo_lite.losses.reference_free import ORPOLoss, SimPOLoss
from nemo_lite.losses.tokens import DFTLoss, NLLLoss
from nemo_lite.losses.unpaired import APOZeroUnpairedLoss, KTOLoss

__all__ = [
    "APODownLoss",
    "APOZeroLoss",
    "APOZeroUnpairedLoss",
    "BCOPairLoss",
    "BradleyTerryLoss",
    "CISPOLoss",
    "ClassificationLoss",
    "DAPOLoss",
    "DFTLoss",
    "DiscoPOPLoss",
    "DrGRPOLoss",
    "EXOPairLoss",
    "GRPOLoss",
    "GSPOLoss",
    "HingeLoss",
    "IPOLoss",
    "JSDLoss",
    "KTOLoss",
    "LabelledOutputs",
    "MixLoss",
    "NCAPairLoss",
    "NLLLoss",
    "ORPOLoss",
    "PairLogProbs",
    "PairRewards",
    "RobustLoss",
    "SAPOLoss",
    "SPPOHardLoss",
    "SampledLogProbs",
    "SigmoidLoss",
    "SigmoidNormLoss",
    "SimPOLoss",
    "TokenLogProbs",
    "UDPOLoss",
    "UnpairedLogProbs",
]
