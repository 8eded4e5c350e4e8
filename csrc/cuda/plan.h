#pragma once
namespace bnext::cuda { struct Limits {}; }
