"""Places where a job can run, behind one interface."""

import warnings

# asyncssh imports ciphers that cryptography has deprecated. We use none, and users can do nothing about it.
warnings.filterwarnings("ignore", message=".* (is deprecated|has been moved)", module=r"asyncssh\.crypto")
