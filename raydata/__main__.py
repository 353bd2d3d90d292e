from raydata.cli import main

main()
