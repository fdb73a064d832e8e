# The mean NLL of the target tokens has no options.
{}
