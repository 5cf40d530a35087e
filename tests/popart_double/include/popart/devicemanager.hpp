#include "double.hpp"
