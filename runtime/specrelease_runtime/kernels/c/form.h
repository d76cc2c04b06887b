/* The kernels, compiled once for each instruction set. The including file names its FORM and gives
 * LANES and the tile sizes that fit its registers. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "vector.h"

#include "panels.h"
#include "linear.h"
#include "rowwise.h"
#include "attention.h"

const Form FORM = {
    PANEL, survey, pack, embed, norm, linear, rotate_and_store, attend, sample, log_softmax,
};
