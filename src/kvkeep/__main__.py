from kvkeep.cli import main

main(prog_name="kvkeep")
