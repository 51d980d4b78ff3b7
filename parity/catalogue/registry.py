"""Every known fault, by its kind and by its id."""

from voxgate.parity.catalogue import front_end, listed, numbers, resampler, resizing, rows, structure, symptoms, tensors

KINDS = {
    "Numbers": list(numbers.FITTED.values()),
    "Choices": [*structure.CHOICES, *structure.SKIPPED.values()],
    "Weights": tensors.OF_WEIGHTS,
    "Rows": rows.OF_ROWS,
    "Padding and resampling": [*resizing.RESIZING, *resampler.RESAMPLER],
    "The front end": front_end.OF_THE_FRONT_END,
    "Other mistakes in a stage": [*listed.REPLAYED, symptoms.COARSER],
    "Taps": [symptoms.WRONG_TAP, symptoms.WRONG_STEP],
    "Ids and text": symptoms.OF_SYMBOLS,
}
FAULTS = {fault.id: fault for faults in KINDS.values() for fault in faults}
