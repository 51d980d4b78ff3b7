"""Every known fault, by its kind and by its id."""

from voxgate.parity.catalogue import listed, numbers, resampler, resizing, rows, structure, symptoms, tensors

KINDS = {
    "Numbers": list(numbers.FITTED.values()),
    "Choices": [*structure.CHOICES, *structure.SKIPPED.values()],
    "Weights": tensors.OF_WEIGHTS,
    "Rows": rows.OF_ROWS,
    "Padding and resampling": [*resizing.RESIZING, *resampler.RESAMPLER],
    "Other mistakes in a stage": [*listed.REPLAYED, symptoms.COARSER],
    "Ids and text": symptoms.OF_SYMBOLS,
}
FAULTS = {fault.id: fault for faults in KINDS.values() for fault in faults}
