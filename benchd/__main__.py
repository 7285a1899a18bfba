from benchd.cli.main import main

main()
