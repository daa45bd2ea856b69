"""Operations on a whole run folder: registering and training grids, writing outputs, merging, removing, exporting."""
