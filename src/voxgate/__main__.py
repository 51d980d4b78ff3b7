from voxgate.cli.main import main

main()
