"""Turn a typed config into a Plan. Planning reads the machine but changes nothing."""
