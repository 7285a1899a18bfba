"""The names of headers, request fields and variables whose values are, or may be, secrets."""

import re

CREDENTIAL_NAME = re.compile(
    r"(authorization|(api|access|secret)[-_]?key|(access|auth|api|session|hf|hub)[-_]?token"
    r"|secret|password)$",
    re.IGNORECASE,
)
SUSPICIOUS_NAME = re.compile(
    r"auth|key|token|secret|pass|pwd|credential|cookie|session|sig|jwt|bearer|^code$", re.IGNORECASE
)
