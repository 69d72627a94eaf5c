package release

import (
	"archive/zip"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"strings"
	"testing"
)

const (
	module = "github.com/leaselock/leaselock"
	home   = "internal/testing/release"
)

// Relaunch returns at once if Released is filled in. Otherwise it builds the program or test in the working directory
// again, with the releases in it, runs that with the same arguments, and exits as it does.
func Relaunch() {
	if len(Released) > 0 {
		return
	}
	err := relaunch(context.Background())
	if exit := (*exec.ExitError)(nil); errors.As(err, &exit) {
		os.Exit(max(exit.ExitCode(), 1))
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "run beside the releases, which needs a git clone with its history: %v\n", err)
		os.Exit(1)
	}
	os.Exit(0)
}

func relaunch(ctx context.Context) error {
	dir, err := os.MkdirTemp("", "leaselock-release-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	overlay, err := writeOverlay(ctx, dir)
	if err != nil {
		return err
	}
	program, build := filepath.Join(dir, "program"), []string{"build"}
	if testing.Testing() {
		build = []string{"test", "-c", "-vet=off", "-ldflags=-w"}
	}
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range info.Settings {
			if setting.Key == "-race" || setting.Key == "-tags" {
				build = append(build, setting.Key+"="+setting.Value)
			}
		}
	}
	if _, err := output(ctx, "go", append(build, "-overlay", overlay, "-o", program, ".")...); err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, program, os.Args[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, os.Stdout, os.Stderr
	return cmd.Run()
}

func output(ctx context.Context, name string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s %s: %s: %s", name, args[0], err.Error(), &stderr)
	}
	return out, nil
}

// writeOverlay fills dir with each release under an import path of its own, and returns the overlay's file.
func writeOverlay(ctx context.Context, dir string) (string, error) {
	out, err := output(ctx, "go", "list", "-f", "{{.Dir}}", module)
	if err != nil {
		return "", err
	}
	root := strings.TrimSpace(string(out))
	overlay := struct{ Replace map[string]string }{map[string]string{}}
	for _, format := range Formats {
		name := fmt.Sprint("format", format)
		sources, err := sourcesOf(ctx, root, format, name)
		if err != nil {
			return "", err
		}
		for path, text := range sources {
			file := filepath.Join(dir, strings.ReplaceAll(path, "/", "_"))
			text = strings.ReplaceAll(text, `"`+module, `"`+module+"/"+home+"/"+name)
			if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
				return "", err
			}
			overlay.Replace[filepath.Join(root, home, path)] = file
		}
	}
	text, err := json.Marshal(overlay)
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, "overlay.json")
	return path, os.WriteFile(path, text, 0o600)
}

// sourcesOf returns the files of one release in a folder with this name, and beside that a copy of present.go
// that adds the release to Released.
func sourcesOf(ctx context.Context, root string, format int, name string) (map[string]string, error) {
	present, err := os.ReadFile(filepath.Join(root, home, "present.go"))
	if err != nil {
		return nil, err
	}
	adapter := strings.NewReplacer("Present", name, "addShares", name+"Shares").Replace(string(present))
	adapter += fmt.Sprintf("\nfunc init() { Released[%d] = %s }\n", format, name)
	sources := map[string]string{name + ".go": adapter}

	archive, err := output(ctx, "git", "-C", root, "archive", "--format=zip", commits[format], ":(glob)*.go",
		"internal")
	if err != nil {
		return nil, err
	}
	files, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	if err != nil {
		return nil, err
	}
	for _, file := range files.File {
		if strings.HasSuffix(file.Name, ".go") && !strings.HasSuffix(file.Name, "_test.go") {
			text, err := fs.ReadFile(files, file.Name)
			if err != nil {
				return nil, err
			}
			sources[name+"/"+file.Name] = string(text)
		}
	}
	return sources, nil
}
