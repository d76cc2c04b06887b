"""The shared vocabulary: releases, bundles, the ladder and the control protocol. No I/O."""
