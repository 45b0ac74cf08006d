from haizen.cli.main import main

main()
