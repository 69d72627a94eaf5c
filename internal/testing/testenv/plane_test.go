package testenv

import (
	"context"
	"os/exec"
	"testing"
	"time"
)

func TestTheServersDoNotOutliveTheirProcess(t *testing.T) {
	p := &Plane{dir: t.TempDir()}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	server := exec.CommandContext(ctx, "sh", "-c", "read -r _", "server", "--data-dir="+p.dir+"/etcd")
	if _, err := server.StdinPipe(); err != nil {
		t.Fatal(err)
	}
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	if err := p.startReaper(); err != nil {
		t.Fatal(err)
	}
	_ = p.leash.Close() // As the death of this process would.
	_ = p.reaper.Wait()
	if err := server.Wait(); ctx.Err() != nil {
		t.Fatalf("the server ran on until the test killed it: %v", err)
	}
}
