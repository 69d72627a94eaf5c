package memstore

import (
	"encoding/json"
	"math/rand/v2"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/apimachinery/pkg/api/equality"
)

func TestTheShortCutAgreesWithThePatchLibrary(t *testing.T) {
	const then, now = `"2000-01-01T00:00:00.000000Z"`, `"2000-01-01T00:00:00.000001Z"`
	text, number := []string{`null`, `"a"`, `"b"`}, []string{`null`, `1`, `2`}
	fields := []struct {
		path   string
		values []string
	}{
		{"/spec/holderIdentity", text}, {"/spec/leaseDurationSeconds", number}, {"/spec/leaseTransitions", number},
		{"/spec/renewTime", []string{`null`, then, now}}, {"/metadata/uid", text},
		{"/metadata/deletionTimestamp", []string{`null`}},
		{"/metadata/annotations/x~1y", text}, {"/metadata/annotations/z", text}, {"/metadata/labels/x", text},
	}
	type wireOperation struct {
		Op    string          `json:"op"`
		Path  string          `json:"path"`
		Value json.RawMessage `json:"value"`
	}
	dice, applied := rand.New(rand.NewPCG(1, 1)), 0
	for range 5000 {
		var ops []wireOperation
		for range 1 + dice.IntN(3) {
			f := fields[dice.IntN(len(fields))]
			ops = append(ops, wireOperation{
				[]string{"test", "add", "add", "remove"}[dice.IntN(4)], f.path,
				[]byte(f.values[dice.IntN(len(f.values))]),
			})
		}
		body, err := json.Marshal(ops)
		var got coordinationv1.Lease
		if err == nil {
			err = json.Unmarshal([]byte(
				`{"metadata":{"uid":"a","annotations":{"x/y":"a"}},"spec":{"holderIdentity":"a",`+
					`"leaseTransitions":1,"renewTime":`+then+`}}`), &got)
		}
		if err != nil {
			t.Fatal(err)
		}
		want := got.DeepCopy()
		gotErr, wantErr := applyPatch(&got, body), applyAsJSON(want, body)
		if (gotErr == nil) != (wantErr == nil) || wantErr == nil && !equality.Semantic.DeepEqual(&got, want) {
			t.Fatalf("%s\ngives %v and %v,\nwant %v and %v", body, &got, gotErr, want, wantErr)
		}
		if wantErr == nil {
			applied++
		}
	}
	if applied < 500 {
		t.Errorf("only %d patches applied", applied)
	}
}
